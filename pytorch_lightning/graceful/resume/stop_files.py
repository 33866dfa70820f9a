"""Names stop checkpoints, finds the one that ``ckpt_path="last"`` means, and removes one that is superseded."""

import itertools
import os
import posixpath
import re
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_NAME = re.compile(r"interrupted-epoch=\d+-step=(\d+)(-v\d+)?\.ckpt")


def free_path(directory: str, epoch: int, step: int) -> str:
    fs, _ = url_to_fs(directory)
    suffixes = itertools.chain([""], (f"-v{version}" for version in itertools.count(1)))
    paths = (os.path.join(directory, f"interrupted-epoch={epoch}-step={step}{suffix}.ckpt") for suffix in suffixes)
    return next(path for path in paths if not fs.exists(path))


def remove_superseded(strategy: Any, source: str, successor: str) -> None:
    """A file that was renamed or lies in another directory is one that the user wants to keep."""
    (fs, old), (_, new) = url_to_fs(source), url_to_fs(successor)
    if isinstance(fs, LocalFileSystem):
        old, new = (
            posixpath.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in (old, new)
        )
    is_sibling = old != new and posixpath.dirname(old) == posixpath.dirname(new)
    if is_sibling and _NAME.fullmatch(posixpath.basename(old)) and fs.exists(new):
        strategy.remove_checkpoint(source)


def mark_as_passed(source: str) -> None:
    """The run that resumed from ``source`` has finished, maybe without leaving a newer checkpoint to show it."""
    fs, path = url_to_fs(source)
    if _NAME.fullmatch(posixpath.basename(path)) and fs.exists(path):
        fs.touch(_marker(path))


def _marker(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), f".{posixpath.basename(path)}.passed")


def newest_stop(trainer: Any, directory: str, rival: object) -> str | None:
    """The newest stop checkpoint in ``directory``, unless training went on past it.

    ``rival`` is the checkpoint that Lightning would take, if any.
    """
    fs, root = url_to_fs(directory)
    fs.invalidate_cache(root)
    names = [posixpath.basename(path.rstrip("/")) for path in fs.ls(root, detail=False)] if fs.exists(root) else []
    steps = {name: int(match[1]) for name in names if (match := _NAME.fullmatch(name))}
    if not steps:
        return None
    newest = max(steps, key=lambda name: (_modified(os.path.join(directory, name)), steps[name]))
    path = os.path.join(directory, newest)
    saved_at = _modified(path)
    if _modified(_marker(path)) >= saved_at:
        return None
    others = {os.path.join(directory, name) for name in names if name.endswith(".ckpt") and name not in steps}
    for other in sorted(others | ({str(rival)} if rival else set()), key=_modified, reverse=True):
        if (modified := _modified(other)) < saved_at:
            break
        # Hooks save files of the same step right after the stop checkpoint. An equal time says nothing about order.
        step = _step_in(trainer, other)
        if step is not None and (step > steps[newest] or (step < steps[newest] and modified > saved_at)):
            return None
    return path


def _modified(path: str) -> float:
    fs, name = url_to_fs(path)
    try:
        return float(fs.modified(name).timestamp())
    except OSError:  # missing, or a link to a checkpoint that is gone
        return 0.0


def _step_in(trainer: Any, path: str) -> int | None:
    try:
        return int(trainer.strategy.checkpoint_io.load_checkpoint(path)["global_step"])
    except Exception:  # sharded, or not readable with the default settings
        named = re.search(r"step=(\d+)", posixpath.basename(path))
        return int(named[1]) if named else None
