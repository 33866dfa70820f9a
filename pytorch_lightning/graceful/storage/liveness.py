"""Shows other processes that a run is alive.

Within one kernel a lock is a fact, since it ends with its process. Across machines it is not: a network file system
may keep a dead node's lock, or not share locks at all. There the holder's touching of the file decides.
"""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..base.clock import monotonic
from ..base.log import swallowing
from .header import digest

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

BEAT_SECONDS = 5.0
# A clock on another machine, or a cache of file times, may be off by this much.
_SKEW_SECONDS = 120.0

# Closing a file anywhere in the process drops its lock, so a file that we hold is never opened again.
_held: set[Path] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)


@cache
def this_kernel() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if os.access(boot, os.R_OK) else socket.gethostname())


class SignOfLife:
    def __init__(self, path: Path) -> None:
        self._path, self._has_ended = path, threading.Event()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _held.add(path)
        with swallowing(f"lock {path}", OSError):
            _lock(self._descriptor)
        self._thread = threading.Thread(target=self._beat, name="lightning-graceful-alive", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._has_ended.is_set():
            with swallowing(f"touch {self._path}", OSError):
                os.utime(self._path)
            self._has_ended.wait(BEAT_SECONDS)

    def end(self) -> None:
        self._has_ended.set()
        self._thread.join(1)
        _held.discard(self._path)
        os.close(self._descriptor)


def is_alive(path: Path, kernel: str, *, may_wait: bool) -> bool:
    """``kernel`` is that of the process that holds the file, or held it."""
    if path in _held:
        return True
    if kernel == this_kernel():
        with suppress(OSError), path.open("r+b") as file:  # without locks, the beat decides here too
            try:
                _lock(file.fileno())
            except (BlockingIOError, PermissionError):
                return True
            return False
    with swallowing(f"read the time of {path}", OSError):
        return _is_beating(path) if may_wait else time.time() - _touched_at(path) < _SKEW_SECONDS
    return False


def _is_beating(path: Path) -> bool:
    first, deadline = _touched_at(path), monotonic() + 3 * BEAT_SECONDS
    while time.time() - first < _SKEW_SECONDS and monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 20)
        if _touched_at(path) != first:
            return True
    return False


def _touched_at(path: Path) -> float:
    with path.open("rb") as file:  # opening it makes NFS ask the server
        return os.fstat(file.fileno()).st_mtime


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:  # not `flock`, which forked workers would keep after a SIGKILL
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
