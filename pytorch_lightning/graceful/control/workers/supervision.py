"""Starts and waits for the DataLoader workers of one run, in such a way that a stop is never held up."""

import math
import multiprocessing
import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import connection
from multiprocessing.process import BaseProcess

from ...base.clock import monotonic
from ...base.console import warn
from ...base.process import CAN_BLOCK, describe_exit, is_main_thread
from ...base.report import Worker
from ...base.settings import Settings
from ...base.torch_internals import workers as torch_workers
from ...base.torch_internals.processes import make_terminate_kill, restore_terminate
from ...base.torch_internals.worker_shutdown import FORK_SERVER_GONE, stop_workers
from ...base.torch_internals.workers import Pool
from ..guardian import SHOW_STACKS
from ..request import StopRequest
from ..signals import Listener
from .protection import protect, start_resource_tracker, start_with_signals_blocked

_SLICE_SECONDS = 0.05
_WEDGED_SECONDS = 0.25
# A lost connection to a dying worker can be noticed before its death is.
_DEATH_LAG_SECONDS = 0.2
_DIED_STARTING = 1
_WINDOWS_CTRL_C = 0xC000013A


class WorkerSupervisor:
    """``while_waiting(seconds, is_hopeless)`` is called as the run waits for workers, and may raise to end the wait."""

    def __init__(
        self, request: StopRequest, listener: Listener, settings: Settings, while_waiting: Callable[[float, bool], None]
    ) -> None:
        self._request = request
        self._listener = listener
        self._settings = settings
        self._while_waiting = while_waiting
        # Weak, because torch stops an iterator's workers when the iterator is dropped.
        self._loaders: weakref.WeakKeyDictionary[Pool, weakref.ref[object]] = weakref.WeakKeyDictionary()
        self._started: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
        self._undo = ExitStack()
        self._stacks: tuple[socket.socket, ...] = ()
        self._has_sigchld = False
        self._awaited: weakref.ref[Pool] | None = None
        self._slice_began = math.inf
        self._is_wedged = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo:
            self._undo.callback(self._hand_back)
            if self._settings.stall_timeout and CAN_BLOCK:
                self._stacks = tuple(map(self._undo.enter_context, socket.socketpair()))
            if torch_workers.has_sigchld_handler():
                self._take_sigchld()
            yield

    def watch(self, iterator: object, loader: object) -> None:
        """Take charge of a loader's iterator, which may still be under construction."""
        if torch_workers.is_pool(iterator) and iterator not in self._loaders:
            self._loaders[iterator] = weakref.ref(loader)
            torch_workers.intercept_wait(iterator, partial(self._wait_for_batch, weakref.ref(iterator)))
            context = getattr(loader, "multiprocessing_context", None) or multiprocessing
            start_resource_tracker(context.get_start_method() or "", self._listener.signals)

    def start(self, process: BaseProcess, start: Callable[[], None]) -> None:
        signals = self._listener.signals
        self._take_sigchld()
        protect(process, self._listener.relay, signals, self._stacks[1] if self._stacks else None)
        try:
            with self._request.shielded():
                start_with_signals_blocked(process, start, {*signals, SHOW_STACKS})
        except (OSError, EOFError) as error:  # a signal to the group has killed the fork server
            self._stop_if_signalled(error)
            raise
        self._started.add(process)
        vars(process)["join"] = partial(self._join, weakref.ref(process))
        # torch's last resort is SIGTERM, which a protected worker survives.
        make_terminate_kill(process)

    def _hand_back(self) -> None:
        for pool in list(self._loaders):
            torch_workers.intercept_wait(pool, None)
        for process in list(self._started):
            del vars(process)["join"]
            restore_terminate(process)

    # Ending them

    def silence(self) -> None:
        for pool in list(self._loaders):
            torch_workers.silence(pool)

    def stop(self) -> list[Worker]:
        self.silence()
        running = list(filter(torch_workers.is_running, list(self._loaders)))
        for pool in running:
            torch_workers.forget_persistent(self._loaders[pool](), pool)
        return stop_workers(running, self._settings.worker_waits.to_leave)

    def kill(self) -> None:
        self.silence()
        for process in self._processes():
            process.kill()

    def _processes(self) -> list[BaseProcess]:
        return [process for pool in list(self._loaders) for process in torch_workers.processes_of(pool)]

    # Waiting for them

    def _wait_for_batch(self, reference: "weakref.ref[Pool]", timeout: float = 5.0) -> tuple[bool, object]:
        """torch's wait, cut into slices between which a stop is noticed."""
        pool, waited, is_ours = reference(), 0.0, threading.get_ident() == self._request.thread
        assert pool is not None
        while True:
            if is_ours:
                self._slice_began, self._awaited = monotonic(), reference
            try:
                result = torch_workers.wait_for_batch(pool, min(_SLICE_SECONDS, timeout - waited))
            except InterruptedError:  # Windows ends a wait so after a Ctrl+C that has raised nothing
                result = False, None
            except Exception as error:
                self._stop_if_signalled(error)
                raise
            finally:
                if is_ours:
                    self._slice_began, self._is_wedged = math.inf, False
            waited += _SLICE_SECONDS
            if result[0] and is_ours:
                self._awaited = None
            if result[0] or (waited >= timeout and torch_workers.has_timeout(pool)):
                return result
            if is_ours:
                self._while_waiting(waited, False)
            if waited >= timeout:
                return result

    def _unwedge(self) -> None:
        """A worker that gets stuck while it hands a batch over blocks the main thread where no timeout applies."""
        is_late = monotonic() - self._slice_began > _WEDGED_SECONDS
        if is_late and self._request.is_made and not self._is_wedged:
            self._is_wedged = True
            signal.pthread_kill(self._request.thread, signal.SIGCHLD)  # ours to handle, and never a press

    def _join(self, reference: "weakref.ref[BaseProcess]", timeout: float | None = None) -> None:
        """torch's wait for a worker at the end of an epoch, which a stop cuts down to our deadline."""
        process, deadline = reference(), monotonic() + (math.inf if timeout is None else timeout)
        assert process is not None
        patience = self._settings.worker_waits.to_leave
        while process.exitcode is None and monotonic() < deadline and self._request.waited < patience:
            type(process).join(process, _SLICE_SECONDS)
        type(process).join(process, 0 if process.exitcode is not None else 0.01)
        is_innocent = process.exitcode in (-getattr(signal, "SIGKILL", 0), FORK_SERVER_GONE)
        if process.exitcode and not is_innocent and not self._request.is_made:
            warn(f"A DataLoader worker crashed after its work was done: {describe_exit(process.exitcode)}.")

    # Saying where they are

    def awaited(self) -> str | None:
        pool = self._awaited() if self._awaited else None
        if pool is None or (number := torch_workers.next_to_deliver(pool)) is None:
            return None
        return f"worker {number} (pid {torch_workers.processes_of(pool)[number].pid}) is behind"

    def stacks(self) -> str:
        text = ""
        if not self._stacks:
            return text
        for pool in list(self._loaders):
            for number, process in enumerate(torch_workers.processes_of(pool)):
                with suppress(OSError):
                    if process.pid and process in self._started and process.is_alive():
                        os.kill(process.pid, SHOW_STACKS)
                        text += f"Worker {number} (pid {process.pid}):\n{_read_until_quiet(self._stacks[0])}"
        return text

    # Their deaths. One that a stop signal has caused is that stop, and any other stays torch's error.

    def _take_sigchld(self) -> None:
        if not self._has_sigchld and is_main_thread() and hasattr(signal, "SIGCHLD"):
            self._has_sigchld = True
            self._undo.enter_context(torch_workers.before_sigchld_handler(self._on_sigchld))
            self._undo.enter_context(self._listener.ticking(self._unwedge))

    def _on_sigchld(self, torch_handler: Callable[[], object]) -> None:
        if self._is_wedged and self._slice_began != math.inf:
            self._while_waiting(math.inf, False)
        try:
            torch_handler()
        except RuntimeError as error:
            crashed = {process for process in self._processes() if process.exitcode}
            done = {process for pool in list(self._loaders) for process in torch_workers.dismissed(pool)}
            if not (self._request.is_ending or (crashed and crashed <= done) or self._blame_signal(error, {0})):
                raise

    def _stop_if_signalled(self, error: Exception) -> None:
        """For an error that came while a worker was started or waited for."""
        if isinstance(error, OSError | EOFError):
            connection.wait([process.sentinel for process in self._processes()], _DEATH_LAG_SECONDS)
        is_ours = threading.get_ident() == self._request.thread and error is not self._request.raised
        if is_ours and self._blame_signal(error, {0, _DIED_STARTING, _WINDOWS_CTRL_C, FORK_SERVER_GONE}):
            self._while_waiting(math.inf, True)

    def _blame_signal(self, error: Exception, innocent_codes: set[int]) -> bool:
        """Whether workers died of a stop signal. Only a recorded signal or a death by SIGINT proves that."""
        self._listener.read()
        codes = {process.exitcode for process in self._processes()} - {None}
        if codes - innocent_codes - {-signum for signum in self._listener.signals}:
            return False
        if -signal.SIGINT in codes:
            self._request.hear(signal.SIGINT)
        if self._request.is_made:
            self._request.note_cause(error)
        return self._request.is_made


def _read_until_quiet(reader: socket.socket) -> str:
    received, patience = b"", _WEDGED_SECONDS
    while connection.wait([reader], patience):
        received, patience = received + reader.recv(1 << 16), _SLICE_SECONDS / 2
    return received.decode(errors="replace")
