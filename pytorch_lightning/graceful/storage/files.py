"""Writes a file so that, whatever happens, the old one or the new one is there, whole."""

import errno
import io
import os
import posixpath
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from . import staging

# An upload to these appears all at once or not at all, and their "rename" is a copy of the whole object.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}
_DISK_FAULTS = (errno.EIO, errno.ENOSPC, errno.EDQUOT)

Fill = Callable[[IO[bytes]], object]


def write_whole(path: object, content: bytes, *, is_synced: bool = True) -> None:
    fill_whole(path, lambda file: file.write(content), is_synced=is_synced)


def remove_checkpoint(path: object) -> None:
    """Removes a file or a sharded directory, if it is there. Of a link, only the link goes."""
    fs, name = url_to_fs(str(path))
    with suppress(FileNotFoundError):
        if not isinstance(fs, LocalFileSystem):
            fs.rm(name, recursive=True)
        elif os.path.isdir(name) and not os.path.islink(name):
            shutil.rmtree(name)
        else:
            os.unlink(name)


def set_aside_name(name: str) -> str:
    """For the old checkpoint, where one rename cannot replace it. After a kill it is found like any other."""
    return f"being-replaced-{name}"


def fill_whole(path: object, fill: Fill, *, is_synced: bool = True) -> None:
    fs, target = url_to_fs(str(path))
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    try:
        if isinstance(fs, LocalFileSystem):
            _write_local(Path(target), fill, is_synced=is_synced)
        elif _OBJECT_STORES.intersection(protocols) or type(fs).mv is AbstractFileSystem.mv:
            # From memory, since that is what these libraries upload in parallel.
            content = io.BytesIO()
            fill(content)
            fs.pipe_file(target, content.getvalue())
        else:
            _write_remote(fs, target, fill)
    except OSError as error:
        # With the errno, OSError picks the matching subclass, such as PermissionError.
        code = error.errno or (errno.EACCES if isinstance(error, PermissionError) else errno.EIO)
        raise OSError(code, f"Could not write ({error.strerror or error})", str(path)) from error


def _write_local(target: Path, fill: Fill, *, is_synced: bool) -> None:
    old = target.stat() if target.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):  # a device or a pipe; a directory raises
        with target.open("wb") as file:
            fill(file)
        return
    staging.clear_abandoned(target.parent)
    staged = target.with_name(staging.staged_name())
    try:
        file = staged.open("xb")
    except PermissionError:
        if old is None:
            raise
        staged = Path(tempfile.gettempdir(), staged.name)  # the file may be ours to write, though its directory is not
        file = staged.open("xb")
    with staging.claimed(staged):
        with file:
            if old is not None:
                copy_permissions(old, staged)
            fill(file)
            if is_synced:
                _flush_to_disk(file)
        _replace(staged, target)
    if is_synced:
        staging.sync(target.parent)


def copy_permissions(old: os.stat_result, new: Path) -> None:
    if sys.platform != "win32":
        for owner in (-1, old.st_uid):  # anyone may pass a file to a group of theirs, only root to another user
            with suppress(OSError):
                os.chown(new, owner, old.st_gid)
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.st_mode))


def _flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno in _DISK_FAULTS:  # otherwise the file system just does not sync
            raise


def _replace(staged: Path, target: Path) -> None:
    try:
        os.replace(staged, target)  # unlike fsspec's `mv`, which on Windows copies over an existing file
    except OSError as error:
        if error.errno in _DISK_FAULTS:
            raise
        # A file that is mounted by itself, a mounted bucket, or a file that a reader has open on Windows.
        with staged.open("rb") as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)
            _flush_to_disk(file)


def _write_remote(fs: AbstractFileSystem, target: str, fill: Fill) -> None:
    if fs.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "it is a directory")
    directory, name = posixpath.split(target)
    staged, aside = (posixpath.join(directory, other) for other in (staging.staged_name(), set_aside_name(name)))
    try:
        with fs.open(staged, "wb") as file:
            fill(file)
        # SMB and DBFS refuse an existing target, each with an error of its own. WebHDFS does so in silence.
        with suppress(Exception) if fs.exists(target) else nullcontext():
            fs.mv(staged, target)
        if fs.exists(staged):
            if fs.exists(aside):
                fs.rm(aside)
            fs.mv(target, aside)
            try:
                fs.mv(staged, target)
            finally:
                if not fs.exists(target):
                    fs.mv(aside, target)
            fs.rm(aside)
    except BaseException:
        with suppress(Exception):
            fs.rm(staged)
        raise
    with suppress(Exception):  # not every store knows times
        for path in fs.ls(directory, detail=False):
            is_staged = staging.STAGED_NAME.fullmatch(posixpath.basename(path))
            if is_staged and (fs.modified(target) - fs.modified(path)).total_seconds() > staging.ABANDONED_SECONDS:
                fs.rm(path)
