"""One replacement of a function of Lightning or torch."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar, cast

from ..stopping.run import Run, current_run
from .namespace import Namespace

if TYPE_CHECKING:
    from types import FunctionType

P = ParamSpec("P")
R = TypeVar("R")
Original = Callable[..., object]

# The layers. A mismatch in one patch turns off its whole layer.
TEARDOWN, SAFE_STOPS, WORKERS, RANKS = "guarded teardown", "safe stops", "workers", "ranks"
EXACT_RESUME, SAFE_SAVES = "exact resume", "safe saves"

FIT = ".loops.fit_loop:_FitLoop"
EPOCH = ".loops.training_epoch_loop:_TrainingEpochLoop"
EVALUATION = ".loops.evaluation_loop:_EvaluationLoop"
PREDICTION = ".loops.prediction_loop:_PredictionLoop"


class Mismatch(Exception):
    """This Lightning or torch is not one that a patch was written for."""


class Patch(NamedTuple):
    """``target`` becomes ``wrap(target)``; of a property, its getter does. Without ``wrap`` it is only checked.

    ``parameters`` names the leading parameters that we rely on, with ``_`` for one that we do not, and then, each
    after a dot, attributes that its code must still use. ``is_optional`` marks what some versions do not have.
    """

    target: str
    parameters: str = ""
    wrap: Callable[[NoReturn], object] | None = None
    is_optional: bool = False

    def is_present(self, lightning: Namespace) -> bool:
        """Raises ``Mismatch`` for a target that we need and cannot use."""
        try:
            target = lightning.get(self.target)
        except (ImportError, AttributeError):
            if self.is_optional:
                return False
            raise Mismatch(f"{self.target} is missing") from None
        if self.parameters:
            self._check(inspect.unwrap(cast("FunctionType", getattr(target, "fget", target))))
        return True

    def _check(self, function: "FunctionType") -> None:
        expected = [word for word in self.parameters.split() if word[0] != "."]
        found = list(inspect.signature(function).parameters)
        # Another library's wrapper may take `*args`, which passes ours on.
        if "args" not in found[: len(expected)] and not _starts_with(found, expected):
            raise Mismatch(f"{self.target} takes ({', '.join(found)})")
        # Nor do the attributes show in a wrapper's code.
        module = self.target.partition(":")[0].removeprefix("fabric")
        if inspect.isfunction(function) and module in function.__module__:
            for attribute in (word[1:] for word in self.parameters.split() if word[0] == "."):
                if attribute not in function.__code__.co_names:
                    raise Mismatch(f"{self.target} does not use {attribute}")

    def apply(self, lightning: Namespace) -> None:
        if self.wrap is None:
            return
        module, _, attributes = self.target.partition(":")
        owner_path, _, name = attributes.rpartition(".")
        owner = lightning.get(f"{module}:{owner_path}")
        target = getattr(owner, name)
        original = getattr(target, "fget", target)
        replacement = wraps(original)(cast("Callable[[object], FunctionType]", self.wrap)(original))
        setattr(owner, name, target.getter(replacement) if isinstance(target, property) else replacement)


def _starts_with(found: list[str], expected: list[str]) -> bool:
    return len(found) >= len(expected) and all(name in ("_", has) for name, has in zip(expected, found, strict=False))


def during_run(wrapper: Callable[Concatenate[Run, Callable[P, R], P], R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A ``wrap`` that calls ``wrapper(run, original, *args)`` during a run, and leaves the target alone outside one."""

    def wrap(original: Callable[P, R]) -> Callable[P, R]:
        def replacement(*args: P.args, **kwargs: P.kwargs) -> R:
            run = current_run()
            return original(*args, **kwargs) if run is None else wrapper(run, original, *args, **kwargs)

        return replacement

    return wrap
