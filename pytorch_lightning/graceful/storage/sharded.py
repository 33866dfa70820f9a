"""Keeps a sharded checkpoint whole while a strategy saves over it. All of this happens on rank 0."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..base.log import debug, swallowing
from . import mounts, staging
from .files import remove_checkpoint, set_aside_name
from .local_files import copy_permissions
from .peek import peek

_WRITTEN_LAST = ("meta.pt", "latest")
_PARTS = re.compile(r"meta\.pt|\.metadata(\.tmp)?|__\d+_\d+\.distcp|latest(\.tmp\.\d+)?|checkpoint|zero_to_\w+\.py")


@contextmanager
def replacing_directory(target: Path) -> Iterator[Path]:
    """Gives the path to save to. Nothing fails before that, since the other ranks are waiting in a collective."""
    with ExitStack() as held:
        holder = None
        with swallowing(f"stage a replacement for {target}"):
            if _is_replaceable(target):
                holder = _make_holder(target, held)
        if holder is None:
            held.close()
            _invalidate(target)
            yield target
            _sync_parts(target)
        else:
            staged = holder / target.name
            yield staged
            _sync_parts(staged)
            _swap(staged, target)


def _is_replaceable(target: Path) -> bool:
    """Whether it is a whole checkpoint with nothing of the user's in it, can be renamed, and has room for a twin."""
    if not target.is_dir() or target.is_symlink() or os.path.ismount(target) or not os.access(target.parent, os.W_OK):
        return False
    if not all(map(_PARTS.fullmatch, os.listdir(target))) or not mounts.can_rename(target.parent):
        return False
    # It raises if there is nothing to lose, or the other nodes' shards are on disks where we cannot rename.
    peek(target)
    staging.clear_abandoned(target.parent)
    size = sum(path.stat().st_size for path in target.rglob("*"))
    usage = shutil.disk_usage(target)
    return usage.free > size * 1.05 or not usage.total  # some mounts give no figures


def _make_holder(target: Path, held: ExitStack) -> Path:
    # Always a new name: over NFS, other nodes would go on writing into a directory that has been renamed.
    holder = target.with_name(staging.staged_name())
    holder.mkdir()
    held.enter_context(staging.claimed(holder))
    # A mounted bucket may rename files and empty directories, but no directory that holds a file.
    probe = holder / staging.staged_name()
    probe.mkdir()
    (probe / "file").touch()
    probe.rename(holder / staging.staged_name())
    return holder


def _invalidate(target: Path) -> None:
    """Empties the part that is written last. A save in place that is cut short would otherwise look whole."""
    for name in _WRITTEN_LAST:
        with swallowing(f"empty {target / name}", OSError), suppress(FileNotFoundError, NotADirectoryError):
            os.truncate(target / name, 0)


def _sync_parts(directory: Path) -> None:
    if directory.is_dir():
        for name in filter(_PARTS.fullmatch, os.listdir(directory)):
            for path in [*(directory / name).rglob("*"), directory / name]:
                staging.sync(path)
        staging.sync(directory)


def _swap(staged: Path, target: Path) -> None:
    aside = target.with_name(set_aside_name(target.name))
    if staged.is_dir():
        copy_permissions(target.stat(), staged)
    try:
        remove_checkpoint(aside)
        target.rename(aside)
    except OSError as error:  # gcsfuse can limit how many files a renamed directory has
        debug(f"{target} cannot be renamed, so its parts are overwritten.", error)
        _copy_over(staged, target)
        return
    try:
        staged.rename(target)
    except BaseException:
        if not target.exists():
            aside.rename(target)
        raise
    staging.sync(target.parent)
    with swallowing(f"remove {aside}", OSError):
        aside.rename(staged)  # there it goes with its holder, also after a kill


def _copy_over(staged: Path, target: Path) -> None:
    if not staged.is_dir():
        shutil.rmtree(target)
        shutil.copyfile(staged, target)
        staging.sync(target)
        return
    _invalidate(target)
    for part in sorted(filter(Path.is_file, staged.rglob("*")), key=lambda path: path.name in _WRITTEN_LAST):
        copy = target / part.relative_to(staged)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(part, copy)
    _sync_parts(target)
