"""What a layer is made of."""

from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from ..base.seam import Seam, Wrap
from ..lightning.run import Run, current_run

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[..., object]

# The layers. A mismatch in one patch turns off its whole layer.
TEARDOWN, SAFE_STOPS, WORKERS, RANKS = "guarded teardown", "safe stops", "workers", "ranks"
SAFE_SAVES, CONTINUING, EXACT_RESUME, ERRORS = "safe saves", "continuing runs", "exact resume", "saves at errors"


class Patch(NamedTuple):
    """Without ``wrap``, the seam is only checked."""

    seam: Seam
    wrap: Wrap | None = None


def during_run(wrapper: Callable[Concatenate[Run, Callable[P, R], P], R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A ``wrap`` that calls ``wrapper(run, original, *args)`` during a run, and leaves the target alone outside one."""

    def wrap(original: Callable[P, R]) -> Callable[P, R]:
        def replacement(*args: P.args, **kwargs: P.kwargs) -> R:
            run = current_run()
            return original(*args, **kwargs) if run is None else wrapper(run, original, *args, **kwargs)

        return replacement

    return wrap
