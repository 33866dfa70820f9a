"""Names what is being written beside its target, and clears away what killed runs have left of that."""

import errno
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..base.log import swallowing
from .liveness import this_kernel
from .mounts import UNSUPPORTED

if sys.platform != "win32":
    import fcntl

# Where no lock tells whether the writer lives, it counts as dead after this long without a write.
ABANDONED_SECONDS = 3600
STAGED_NAME = re.compile(r"\.([0-9a-f]{8}-)?[0-9a-f]{32}\.partial")


def staged_name() -> str:
    """A new name with nothing of the target's, which Lightning's searches for ``last*`` would match."""
    return f"{_prefix()}{uuid.uuid4().hex}.partial"


def _prefix() -> str:
    """Some network file systems keep locks within one kernel, so the name tells which one writes."""
    return f".{this_kernel()[:8]}-"


@contextmanager
def claimed(staged: Path, descriptor: int | None = None) -> Iterator[None]:
    """Locks ``staged``, which is still empty, to show that its writer lives. Removes what is left of it after.

    A file is locked through the ``descriptor`` that writes it, since SMB denies all others access to a locked file.
    The lock outlasts the closing of that descriptor.
    """
    try:
        with ExitStack() as held:
            if sys.platform != "win32":
                with swallowing(f"lock {staged}", OSError):
                    holder = os.open(staged, os.O_RDONLY) if descriptor is None else os.dup(descriptor)
                    held.callback(_release, holder)
                    fcntl.flock(holder if descriptor is None else descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    finally:
        remove(staged)


def _release(holder: int) -> None:
    if sys.platform != "win32":
        with swallowing("unlock a staged file", OSError):
            fcntl.flock(holder, fcntl.LOCK_UN)  # a process that was forked meanwhile would keep the lock
    with swallowing("close a staged file's lock", OSError):
        os.close(holder)


def clear_abandoned(directory: Path) -> None:
    with swallowing(f"look for staged files in {directory}", OSError):
        for name in filter(STAGED_NAME.fullmatch, os.listdir(directory)):
            with swallowing(f"clear away {name}", OSError):
                if _is_abandoned(directory / name):
                    remove(directory / name)


def _is_abandoned(staged: Path) -> bool:
    files = [path.stat() for path in (staged.rglob("*") if staged.is_dir() else [staged])]
    is_old = time.time() - max(file.st_mtime for file in [staged.stat(), *files]) > ABANDONED_SECONDS
    # An empty one may be about to be locked.
    if not is_old and not (staged.name.startswith(_prefix()) and any(file.st_size for file in files)):
        return False
    if sys.platform == "win32":
        return is_old
    try:
        with _opened(staged) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return is_old
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def remove(staged: Path) -> None:
    with swallowing(f"remove {staged}", OSError), suppress(FileNotFoundError):
        if staged.is_dir():
            shutil.rmtree(staged)
        else:
            staged.unlink()


def sync_descriptor(descriptor: int) -> None:
    """Waits for the disk. Any error means that data may be lost, unless the file system just does not sync."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.EINVAL}:
            raise


def sync(path: Path) -> None:
    """Syncs a directory or a closed file, where one may be opened and synced for reading. Windows allows neither."""
    try:
        with _opened(path) as descriptor:
            sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EBADF, errno.ENOENT):
            raise
