"""Starts a child process so that no stop signal can reach it before it is ready, and runs inside DataLoader workers."""

import faulthandler
import multiprocessing
import multiprocessing.resource_tracker
import operator
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from types import FrameType

from ...base.process import CAN_BLOCK, KEYS, blocked, is_main_thread, unblock
from ...base.torch_internals import processes
from ...base.torch_internals.workers import die_with_parent, wrap_worker_init
from ..guardian import SHOW_STACKS
from ..signals import Handler


def start_with_signals_blocked(process: BaseProcess, start: Callable[[], None], signals: Collection[int]) -> None:
    """The child has to unblock them. One that was sent in the meantime is delivered then."""
    if CAN_BLOCK and processes.start_method_of(process) != "forkserver":
        with blocked(signals):
            return start()
    # A fork server that starts now would hand our mask on to unrelated children, and Windows has no mask.
    with processes.pickled_with_name(process, _BlockingName(process.name, signals)):
        return start()


def start_resource_tracker(start_method: str, signals: Collection[int]) -> None:
    """Python's helper for spawned children ignores SIGINT and SIGTERM, but would die of any other stop signal."""
    fatal = set(signals) - {signal.SIGINT, signal.SIGTERM}
    if fatal and CAN_BLOCK and start_method != "fork":
        with blocked(fatal):
            multiprocessing.resource_tracker.ensure_running()


@dataclass
class _BlockingName:
    """A process name that blocks signals as it is unpickled, which the child does before its slow imports."""

    name: str
    signals: Collection[int]

    def __reduce__(self) -> tuple[object, ...]:
        if CAN_BLOCK:
            calls = [_Call(signal.pthread_sigmask, (signal.SIG_BLOCK, list(self.signals)))]
        else:  # for good, since Windows' console tells the main process too
            calls = [_Call(signal.signal, (signum, signal.SIG_IGN)) for signum in KEYS if signum in self.signals]
        return operator.getitem, ((self.name, *calls), 0)


@dataclass
class _Call:
    """Is made where it is unpickled."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return self.function, self.arguments


def protect(process: BaseProcess, relay: socket.socket, signals: Collection[int], stacks: socket.socket | None) -> None:
    """Make a worker that is about to start pass stop signals on to the main process, and live on."""
    # The kernel ties its parent-death signal to the thread that started the child, and to the fork server if any.
    kernel_follows = sys.platform == "linux" and is_main_thread() and processes.start_method_of(process) != "forkserver"
    # As `worker_init_fn`, this runs right after torch has installed a SIGTERM handler of its own.
    wrap_worker_init(process, lambda user_init: _WorkerInit(user_init, relay, signals, stacks, kernel_follows))
    # With a temporary directory of its own, a worker that is killed leaks it, and one that leaves during its first
    # batch removes it while another thread puts a socket in.
    processes.share_temporary_directory(process)


# The signal module takes the repr of each handler that it returns, and the user's function may have a slow one.
@dataclass(repr=False)
class _WorkerInit:
    user_init: Callable[[int], None] | None
    relay: socket.socket
    signals: Collection[int]
    stacks: socket.socket | None
    kernel_follows_parent: bool

    def __call__(self, worker_id: int) -> None:
        self._follow_parent()
        before = {signum: signal.getsignal(signum) for signum in self.signals}
        for signum, handler in before.items():
            if handler is not signal.SIG_IGN or signum == signal.SIGTERM:
                signal.signal(signum, self._pass_on)
        if CAN_BLOCK:
            os.register_at_fork(after_in_child=partial(_restore, before))
        if self.stacks is not None:
            faulthandler.register(SHOW_STACKS, file=self.stacks)
        unblock([*self.signals, SHOW_STACKS])
        if self.user_init is not None:
            self.user_init(worker_id)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._pass_on_and_raise)

    def _tell_main_process(self, signum: int) -> bool:
        try:
            self.relay.send(bytes([signum]))
        except OSError:
            return False
        return True

    def _pass_on(self, signum: int, frame: FrameType | None) -> None:
        if not self._tell_main_process(signum):
            # The worker has outlived the run. torch's workers leave with status 0 when they are told to.
            os._exit(0)

    def _pass_on_and_raise(self, signum: int, frame: FrameType | None) -> None:
        # torch swallows the exception and exits 0, which would leave no trace of the signal.
        self._tell_main_process(signum)
        raise KeyboardInterrupt

    def _follow_parent(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        if self.kernel_follows_parent:
            die_with_parent()
            if os.getppid() == parent.pid:
                return
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _restore(handlers: dict[int, Handler]) -> None:
    for signum, handler in handlers.items():
        if handler is not None:
            signal.signal(signum, handler)


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)
