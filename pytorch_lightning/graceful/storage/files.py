"""Writes a file so that, whatever happens, the old one or the new one is there, whole."""

import errno
import io
import os
import posixpath
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ..base.log import note_swallowed, swallowing
from . import staging
from .local_files import Fill, write_local
from .watching import Change, notify

# An upload to these appears all at once or not at all, and their "rename" is a copy of the whole object.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}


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


def is_present(fs: AbstractFileSystem, path: str) -> bool:
    """Unlike ``fs.exists``, it does not take a disk's error for a missing file."""
    try:
        fs.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except Exception as error:
        if isinstance(fs, LocalFileSystem):
            raise
        # Some stores report a missing file with an error of their own.
        note_swallowed(error, f"look up {path}")
        return bool(fs.exists(path))
    return True


def set_aside_name(name: str) -> str:
    """The name that an old checkpoint has for a moment, where one rename cannot replace it."""
    return f"being-replaced-{name}"


def fill_whole(path: object, fill: Fill, *, is_synced: bool = True) -> None:
    """Writes what ``fill`` writes, and may call it more than once. A file that is not synced can be lost with power."""
    fs, target = url_to_fs(str(path))
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    try:
        if isinstance(fs, LocalFileSystem):
            write_local(Path(target), fill, is_synced=is_synced)
            return
        notify(str(path), Change.REPLACE)
        if _OBJECT_STORES.intersection(protocols) or type(fs).mv is AbstractFileSystem.mv:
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


def _write_remote(fs: AbstractFileSystem, target: str, fill: Fill) -> None:
    if fs.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "it is a directory")
    directory, name = posixpath.split(target)
    staged, aside = (posixpath.join(directory, other) for other in (staging.staged_name(), set_aside_name(name)))
    try:
        with fs.open(staged, "wb") as file:
            fill(file)
        # SMB and DBFS refuse an existing target, each with an error of its own. WebHDFS does so in silence.
        with swallowing(f"rename onto {target}") if is_present(fs, target) else nullcontext():
            fs.mv(staged, target)
        if is_present(fs, staged):
            if is_present(fs, aside):
                fs.rm(aside)
            fs.mv(target, aside)
            try:
                fs.mv(staged, target)
            finally:
                if not is_present(fs, target):
                    fs.mv(aside, target)
            fs.rm(aside)
    except BaseException:
        with swallowing(f"remove {staged}"):
            fs.rm(staged)
        raise
    with swallowing(f"clear away staged files in {directory}"):  # not every store knows times
        for path in fs.ls(directory, detail=False):
            is_staged = staging.STAGED_NAME.fullmatch(posixpath.basename(path))
            if is_staged and (fs.modified(target) - fs.modified(path)).total_seconds() > staging.ABANDONED_SECONDS:
                fs.rm(path)
