"""What a thread can do with the process's signals, apart from handling them."""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

CAN_BLOCK = hasattr(signal, "pthread_sigmask")
STOP_SIGNALS = tuple(int(each) for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"))
_KEY_NAMES = {"SIGINT": "Ctrl+C", "SIGBREAK": "Ctrl+Break"}
KEYS = {int(each): _KEY_NAMES[each.name] for each in signal.Signals if each.name in _KEY_NAMES}


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def blocked(signals: Collection[int]) -> Iterator[None]:
    """Hold signals back from this thread, and so from a process that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals) if CAN_BLOCK else ()
    try:
        yield
    finally:
        if CAN_BLOCK:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock(signals: Collection[int]) -> None:
    if CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def die_by(signum: int) -> NoReturn:
    """End the process from any thread, in the way that a shell takes for a death by this signal."""
    if signum == signal.SIGINT and os.name == "posix":
        # signal.signal works on the main thread only.
        ctypes.CDLL(None).signal(int(signum), None)
        unblock([signum])
        signal.raise_signal(signum)
    os._exit(128 + signum)


def describe_exit(code: int) -> str:
    if code < 0 and -code in set(signal.Signals):
        return f"its process was killed by {signal.Signals(-code).name}"
    return f"its process exited with status {code}"


def pid_scope() -> str | None:
    """Equal for two processes that can look each other up by their ids. None where that cannot be told."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def has_exited(pid: int) -> bool:
    """For a process in the same ``pid_scope``."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True
