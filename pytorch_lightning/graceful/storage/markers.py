"""Empty files beside the checkpoints, which say what no checkpoint can: whether its run went on to its end.

A run has an ``.unfinished-ID`` from its first save to its end, and holds a lock on it while it is alive. So a run that
finishes leaves what it would in stock. A stop checkpoint stands for an unfinished run by itself, until it is passed.
"""

import os
import posixpath
import re
import sys
from contextlib import suppress

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

if sys.platform != "win32":
    import fcntl

# Not `flock`, which forked workers would keep after a SIGKILL. But closing the file anywhere drops this kind of lock.
_locked: dict[str, int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locked.clear)


def unfinished(run: str) -> str:
    return f".unfinished-{run}"


def passed(checkpoint_name: str) -> str:
    """Lightning takes any name with ``ckpt_`` in it for a requeue file, and fails if that is not there."""
    return f".{checkpoint_name.replace('ckpt_', 'ckpt-')}.passed"


def _home(directory: str) -> tuple[AbstractFileSystem, str]:
    """Scripts take whatever they find in a logger's ``checkpoints`` for one, so that has its markers one level up."""
    fs, root = url_to_fs(directory)
    return fs, re.sub(r"(/version_\d+)/checkpoints/?$", r"\1", root)


def all_unfinished(directory: str) -> set[str]:
    fs, root = _home(directory)
    fs.invalidate_cache(root)
    paths = fs.ls(root, detail=False) if fs.exists(root) else []
    return {name for name in map(posixpath.basename, paths) if name.startswith(unfinished(""))}


def is_unfinished(directory: str, run: str) -> bool:
    fs, root = _home(directory)
    return bool(fs.exists(posixpath.join(root, unfinished(run))))


def mark_unfinished(directory: str, run: str) -> None:
    fs, root = _home(directory)
    path = posixpath.join(root, unfinished(run))
    fs.makedirs(root, exist_ok=True)
    if sys.platform == "win32" or not isinstance(fs, LocalFileSystem):
        fs.touch(path)
    elif run not in _locked:
        _locked[run] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(_locked[run], fcntl.LOCK_EX | fcntl.LOCK_NB)


def release(run: str) -> None:
    if run in _locked:
        os.close(_locked.pop(run))


def is_alive(directory: str, run: str) -> bool:
    fs, root = _home(directory)
    if run in _locked or sys.platform == "win32" or not isinstance(fs, LocalFileSystem):
        return run in _locked
    with suppress(OSError), open(posixpath.join(root, unfinished(run)), "rb") as marker:
        try:
            fcntl.lockf(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def mark_finished(directory: str, run: str) -> None:
    release(run)
    fs, root = _home(directory)
    with suppress(FileNotFoundError):
        fs.rm_file(posixpath.join(root, unfinished(run)))


def mark_passed(checkpoint: str) -> None:
    fs, path = url_to_fs(checkpoint)
    if fs.exists(path):
        fs.touch(posixpath.join(posixpath.dirname(path), passed(posixpath.basename(path))))
