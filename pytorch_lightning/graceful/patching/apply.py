"""Checks every seam, and only then patches them all."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import TracebackType
from typing import Any

from ..checkpoints.files import save_checkpoint
from ..configuration import SettingError, is_enabled
from ..core.namespace import SUPPORTED_VERSIONS, Namespace
from ..core.run import current_run
from ..resume.keeper import StopKeeper
from .entry import call_trainer
from .loops import FitLoopCalls, with_batch_point
from .seams import ENTRY, FIT_LOOP_CALLS, LIGHTNING_SEAMS, SAVE, SHARED_SEAMS, TRAINING_BATCH, USED, Seam

_PASSING_ON = {__name__, call_trainer.__module__, FitLoopCalls.__module__, StopKeeper.__module__}
_patched: set[Namespace] = set()
_patching = threading.Lock()


class Mismatch(Exception):
    """This Lightning or torch is not one that the patches were written for."""


def apply_seams(lightning: Namespace) -> None:
    with _patching:
        if lightning in _patched:
            return
        if not lightning.is_supported:
            known = ", ".join(f"{major}.{minor}" for major, minor in SUPPORTED_VERSIONS)
            raise Mismatch(f"it supports versions {known}")
        for seam in (ENTRY, FIT_LOOP_CALLS, TRAINING_BATCH, SAVE, *USED):
            _is_present(lightning, seam)
        seams = [
            seam for seam in (*LIGHTNING_SEAMS, *(() if _patched else SHARED_SEAMS)) if _is_present(lightning, seam)
        ]
        for seam in seams:
            _replace(lightning, seam, lambda original, seam=seam: _wrapped(seam, original))  # type: ignore[misc]
        _replace(lightning, ENTRY, lambda stock: _entry(lightning, stock))
        _replace(lightning, FIT_LOOP_CALLS, FitLoopCalls)
        _replace(lightning, TRAINING_BATCH, with_batch_point)
        _replace(lightning, SAVE, _safe_save)
        _patched.add(lightning)


def _is_present(lightning: Namespace, seam: Seam) -> bool:
    try:
        target = lightning.get(seam.target)
    except (ImportError, AttributeError):
        if seam.is_optional:
            return False
        raise Mismatch(f"{seam.target} is missing") from None
    if expected := seam.parameters.split():
        found = list(inspect.signature(getattr(target, "fget", target)).parameters)
        # Another library's wrapper may take `*args`, which passes ours on.
        if found[: len(expected)] != expected and "args" not in found[: len(expected)]:
            raise Mismatch(f"{seam.target} takes ({', '.join(found)})")
    return True


def _replace(lightning: Namespace, seam: Seam, make: Callable[[Any], Any]) -> None:
    module, _, attributes = seam.target.partition(":")
    owner_path, _, name = attributes.rpartition(".")
    owner = lightning.get(f"{module}:{owner_path}")
    original = getattr(owner, name)
    setattr(owner, name, original.getter(make(original.fget)) if isinstance(original, property) else make(original))


def _wrapped(seam: Seam, original: Callable[..., Any]) -> Callable[..., Any]:
    wrapper, keeper_wrapper = seam.wrapper, seam.keeper

    @wraps(original)
    def with_run(*args: Any, **kwargs: Any) -> Any:
        run = current_run()
        if run is None or wrapper is None:
            return original(*args, **kwargs)
        return wrapper(run, original, *args, **kwargs)

    @wraps(original)
    def with_keeper(*args: Any, **kwargs: Any) -> Any:
        run = current_run()
        if run is None or run.keeper is None or keeper_wrapper is None:
            return with_run(*args, **kwargs)
        return keeper_wrapper(run.keeper, with_run, *args, **kwargs)

    return with_run if keeper_wrapper is None else with_keeper


def _entry(lightning: Namespace, stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def enter(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_trainer(lightning, stock, *args, **kwargs)
        except BaseException as error:
            _hide_wrappers(error.__traceback__)
            raise

    return enter


def _hide_wrappers(entry: TracebackType | None) -> None:
    """Take the frames that only passed the call on out of a traceback, which they would make twice as long."""
    while entry is not None and (following := entry.tb_next) is not None:
        if following.tb_next is not None and following.tb_frame.f_globals.get("__name__") in _PASSING_ON:
            entry.tb_next = following.tb_next
        else:
            entry = following


def _safe_save(stock: Callable[..., None]) -> Callable[..., None]:
    """Not tied to a run: users save after ``fit``, and AsyncCheckpointIO saves on a thread of its own."""

    @wraps(stock)
    def save(checkpoint: dict[str, Any], filepath: Any) -> None:
        with suppress(SettingError):
            if not is_enabled():
                return stock(checkpoint, filepath)
        return save_checkpoint(checkpoint, filepath)

    return save
