"""Ends a process whose main thread is stuck while it holds the GIL, which stops all of our threads too.

``faulthandler`` shows stacks without the GIL, but its timer cannot be started by a signal that comes once the GIL is
lost. So a tiny second process keeps the time. It runs this file, which therefore imports only the standard library.
"""

import faulthandler
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

# Asks a process for its stacks. Nobody else is likely to use it.
SHOW_STACKS: int = getattr(signal, "SIGRTMAX", 0) - 1 if sys.platform == "linux" else getattr(signal, "SIGPROF", 0)
_TICK_SECONDS = 0.25


class Guardian:
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    @classmethod
    @contextmanager
    def guarding(cls, inlets: Collection[socket.socket], signals: Collection[int]) -> Iterator["Guardian | None"]:
        """A byte of ``signals`` that stays unread in one of the ``inlets`` is a stop that nobody has noticed."""
        if os.name != "posix" or getattr(sys, "frozen", False):
            yield None
            return
        descriptors = [inlet.fileno() for inlet in inlets]
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), bytes(signals).hex(), *map(str, descriptors)]
        with ExitStack() as undo:
            faulthandler.register(SHOW_STACKS, file=2)
            undo.callback(faulthandler.unregister, SHOW_STACKS)
            # It inherits the mask, so no signal to the whole group ends it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTSTP})
            try:
                process = undo.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            undo.callback(process.kill)
            assert process.stdin is not None
            os.set_blocking(process.stdin.fileno(), False)
            yield cls(process.stdin.fileno())

    def allow(self, seconds: float, once_signalled: float) -> None:
        """How long this process may stay silent from now on, and how long after a stop signal."""
        with suppress(OSError):
            os.write(self._pipe, f"{seconds} {once_signalled}\n".encode())


def show_stacks_and_kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, SHOW_STACKS)
        time.sleep(_TICK_SECONDS)
        os.kill(pid, signal.SIGKILL)


def _unread(inlet: socket.socket) -> bytes:
    try:
        return inlet.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError:
        return b""


def _guard(parent: int, signals: set[int], inlets: list[socket.socket]) -> None:
    left = once_signalled = math.inf
    while os.getppid() == parent:
        if left <= 0:
            with suppress(OSError):
                os.write(2, f"\nProcess {parent} is past its deadline and holds the GIL. Ending it.\n".encode())
            return show_stacks_and_kill(parent)
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (words := os.read(0, 1 << 16).split()):
                break
            left, once_signalled = map(float, words[-2:])
        else:  # counted in ticks, so that a job that is suspended loses no time
            is_signalled = any(signals.intersection(_unread(inlet)) for inlet in inlets)
            left = min(left - _TICK_SECONDS, once_signalled if is_signalled else math.inf)
    return None


if __name__ == "__main__":
    _guard(int(sys.argv[1]), set(bytes.fromhex(sys.argv[2])), [socket.socket(fileno=int(n)) for n in sys.argv[3:]])
