"""Keeps a sharded checkpoint whole while a strategy saves over it. All of this happens on rank 0."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import staging
from .files import copy_permissions, remove_checkpoint, set_aside_name
from .peek import Damaged, peek

_WRITTEN_LAST = ("meta.pt", "latest")
_PARTS = re.compile(r"meta\.pt|\.metadata(\.tmp)?|__\d+_\d+\.distcp|latest(\.tmp\.\d+)?|checkpoint|zero_to_\w+\.py")


@contextmanager
def replacing_directory(target: Path) -> Iterator[Path]:
    """Gives the path to save to. A save in place that is cut short would mix two steps' shards, and look whole."""
    if not _is_replaceable(target):
        yield target
        return
    try:
        peek(target)
    except Damaged:
        # Nothing to lose, or the other nodes' shards are on disks of their own, where we cannot rename.
        for name in _WRITTEN_LAST:
            with suppress(FileNotFoundError):
                os.truncate(target / name, 0)
        yield target
        return
    staging.clear_abandoned(target.parent)
    # Always a new name: over NFS, other nodes would go on writing into a directory that has been renamed.
    holder, aside = target.with_name(staging.staged_name()), target.with_name(set_aside_name(target.name))
    holder.mkdir()
    with staging.claimed(holder):
        staged = holder / target.name
        yield staged
        for path in holder.rglob("*"):
            staging.sync(path)
        if staged.is_dir():
            copy_permissions(target.stat(), staged)
        remove_checkpoint(aside)
        target.rename(aside)
        staged.rename(target)
        staging.sync(target.parent)
        aside.rename(holder / aside.name)


def _is_replaceable(target: Path) -> bool:
    """Not a directory that has anything of the user's in it, nor one that cannot be renamed."""
    if not target.is_dir() or target.is_symlink() or os.path.ismount(target) or not os.access(target.parent, os.W_OK):
        return False
    return all(map(_PARTS.fullmatch, os.listdir(target)))
