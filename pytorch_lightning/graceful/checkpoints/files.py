"""Writes a file so that, whatever happens, the old one or the new one is there, whole."""

import errno
import io
import os
import posixpath
import shutil
import uuid
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

# An upload to these appears all at once or not at all, and their "rename" is a copy of the whole object.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}


def write_whole(path: object, content: bytes) -> None:
    try:
        fs, target = url_to_fs(str(path))
        if _OBJECT_STORES.intersection([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol):
            fs.pipe_file(target, content)
        else:
            _stage_and_rename(fs, target, content)
    except Exception as error:
        # With the errno, OSError picks the matching subclass, such as PermissionError.
        code = getattr(error, "errno", None) or (errno.EACCES if isinstance(error, PermissionError) else errno.EIO)
        raise OSError(code, f"Could not write ({getattr(error, 'strerror', None) or error})", str(path)) from error


def _stage_and_rename(fs: Any, target: str, content: bytes) -> None:
    if fs.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "it is a directory")
    # The name has nothing of the target's, which Lightning's searches for `last*` and `hpc_ckpt_*` would match.
    staged = posixpath.join(posixpath.dirname(target), f".{uuid.uuid4().hex}.partial")
    try:
        with fs.open(staged, "wb") as file:
            file.write(content)
        fs.mv(staged, target)
    except BaseException:
        with suppress(OSError):
            fs.rm(staged)
        raise


def save_checkpoint(checkpoint: dict[str, Any], filepath: object) -> None:
    content = io.BytesIO()
    torch.save(checkpoint, content)
    write_whole(filepath, content.getvalue())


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
