"""Replaces a local or mounted file by a rename, and writes it in place, as Lightning does, where that cannot be."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from ..base.log import debug, swallowing
from . import mounts, staging

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_WRITE_BACK_BYTES = 2**23


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


Fill = Callable[[Sink], object]


def write_local(target: Path, fill: Fill, *, is_synced: bool) -> None:
    _LocalWrite(target, fill, is_synced=is_synced).perform()


def copy_permissions(old: os.stat_result, new: Path) -> None:
    if sys.platform != "win32":
        for owner in (-1, old.st_uid):  # anyone may pass a file to a group of theirs, only root to another user
            with swallowing(f"keep the owner of {new}", OSError):
                os.chown(new, owner, old.st_gid)
    with swallowing(f"keep the mode of {new}", OSError):
        new.chmod(stat.S_IMODE(old.st_mode))


class _LocalWrite:
    def __init__(self, target: Path, fill: Fill, *, is_synced: bool) -> None:
        self._target, self._fill, self._is_synced = target, fill, is_synced
        self._old: os.stat_result | None = None
        with suppress(FileNotFoundError):
            self._old = target.stat()
        self._staged_bytes = 0

    def perform(self) -> None:
        target, old = self._target, self._old
        if old is not None and not stat.S_ISREG(old.st_mode):  # a device or a pipe; a directory raises
            with target.open("wb") as file:
                self._fill(file)
            return
        try:
            is_replaced = mounts.can_rename(target.parent) and self._replace()
        except OSError as error:
            if error.errno not in _NO_ROOM or not self._fits_in_place():
                raise
            debug(f"There is no room for {target} beside the old one.", error)
            self._write_in_place()
        else:
            if not is_replaced:
                if old is not None:
                    self._count_bytes()  # an object that cannot be pickled must not cost the old file
                self._write_in_place()
        if self._is_synced:
            staging.sync(target.parent)

    def _replace(self) -> bool:
        """Returns False, having changed nothing, if the file cannot be replaced by a rename."""
        target = self._target
        staging.clear_abandoned(target.parent)
        staged = target.with_name(staging.staged_name())
        try:
            file = staged.open("xb")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            return False  # the file may be ours to write, though its directory is not
        with file, staging.claimed(staged, file.fileno()):
            try:
                with file:
                    if self._old is not None:
                        copy_permissions(self._old, staged)
                    self._write(file)
            except OSError:
                with swallowing("see how far the write got", OSError):
                    self._staged_bytes = staged.stat().st_size
                raise
            try:
                os.replace(staged, target)  # unlike fsspec's `mv`, which on Windows copies over an existing file
            except OSError as error:
                if error.errno in (errno.EIO, *_NO_ROOM):
                    raise
                # A file that is mounted by itself, a mounted bucket, or a file that a reader has open on Windows.
                mounts.note_refused_rename(target.parent, error)
                return False
        return True

    def _fits_in_place(self) -> bool:
        if self._old is None or self._target.is_symlink():
            return False
        needed = self._count_bytes()
        # A quota shows only in how far the staged file got, and not even there if the error came with the sync.
        room = min(self._staged_bytes, shutil.disk_usage(self._target).free) if self._staged_bytes < needed else 0
        block = getattr(self._old, "st_blksize", 1)
        return needed <= room + self._old.st_size + -self._old.st_size % min(block, 4096)

    def _count_bytes(self) -> int:
        self._fill(counter := _Counter())
        return counter.size

    def _write_in_place(self) -> None:
        target = self._target
        debug(f"Writing {target} in place.")
        if target.is_symlink():
            with swallowing(f"replace the link {target}", OSError):
                target.unlink()
        try:
            with target.open("wb") as file:
                self._write(file)
        except BaseException:
            if self._old is None:
                staging.remove(target)
            raise

    def _write(self, file: BinaryIO) -> None:
        if self._is_synced:
            self._fill(_WritingBack(file))
            file.flush()
            staging.sync_descriptor(file.fileno())
        else:
            self._fill(file)


class _Counter:
    def __init__(self) -> None:
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)


class _WritingBack:
    """Has the disk work while the rest is still being written, so that little is left for the sync to wait for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written = self._sent = 0

    def write(self, data: bytes | memoryview) -> None:
        self._written += self._file.write(data)
        if sys.platform == "linux" and self._written - self._sent >= _WRITE_BACK_BYTES:
            # Linux starts to write these pages out. It drops only clean ones, so they stay cached for a reader.
            with swallowing("start the write-back", OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, self._written - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = self._written
