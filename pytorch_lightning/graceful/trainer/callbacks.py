"""Wrappers that keep Lightning's own callbacks from doing harm at an abnormal end."""

from collections.abc import Callable
from typing import Any

from fsspec.core import url_to_fs

from ..stopping.request import Phase
from ..stopping.run import Run

Original = Callable[..., Any]


def only_after_success(run: Run, original: Original, callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not trainer.interrupted:
        original(callback, trainer, *args, **kwargs)


def swap_averaged_weights(run: Run, original: Original, callback: Any, module: Any) -> None:
    with run.request.during(Phase.SHIELDED):
        original(callback, module)
        if not run.request.ending:
            run.recovery.note_swap(callback)


def save_on_exception(run: Run, original: Original, callback: Any, *args: Any, **kwargs: Any) -> None:
    """A run that has not yet restored its state must not replace the file that it was to restore it from."""
    fs, path = url_to_fs(str(callback.ckpt_path))
    if run.is_restored or not fs.exists(path):
        original(callback, *args, **kwargs)
