"""Checks every seam, and only then patches them all."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from ..checkpoints.files import save_checkpoint
from ..configuration import SettingError, is_enabled
from .entry import call_trainer
from .loops import FitLoopCalls, with_batch_point
from .namespace import SUPPORTED_VERSIONS, Namespace
from .patch import Mismatch
from .resume_patches import PATCHES
from .stop_patches import ENTRY, LIGHTNING_SEAMS, SAVE, SHARED_SEAMS, TRAINING_BATCH, USED

_patched: set[Namespace] = set()
_patching = threading.Lock()


def apply_seams(lightning: Namespace) -> None:
    with _patching:
        if lightning in _patched:
            return
        if not lightning.is_supported:
            known = ", ".join(f"{major}.{minor}" for major, minor in SUPPORTED_VERSIONS)
            raise Mismatch(f"it supports versions {known}")
        special = (
            ENTRY._replace(wrap=lambda stock: lambda *args, **kwargs: call_trainer(lightning, stock, *args, **kwargs)),
            TRAINING_BATCH._replace(wrap=with_batch_point),
            SAVE._replace(wrap=_safe_save),
        )
        patches = (*special, *USED, *LIGHTNING_SEAMS, *SHARED_SEAMS, *PATCHES)
        for patch in [patch for patch in patches if patch.is_present(lightning)]:
            if not _patched or patch.target.startswith((".", "fabric.")):
                patch.apply(lightning)
        fit_loop = lightning.get(".loops.fit_loop")
        fit_loop.call = FitLoopCalls(fit_loop.call)
        _patched.add(lightning)


def _safe_save(stock: Callable[..., None]) -> Callable[..., None]:
    """Not tied to a run: users save after ``fit``, and AsyncCheckpointIO saves on a thread of its own."""

    @wraps(stock)
    def save(checkpoint: dict[str, Any], filepath: Any) -> None:
        with suppress(SettingError):
            if not is_enabled():
                return stock(checkpoint, filepath)
        return save_checkpoint(checkpoint, filepath)

    return save
