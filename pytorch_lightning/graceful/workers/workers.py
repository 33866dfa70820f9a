"""Starts and waits for the DataLoader workers of one run, in such a way that a stop is never held up."""

import math
import multiprocessing
import select
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL, signal_handling

from ..stopping.process import is_main_thread
from ..stopping.report import Worker
from ..stopping.request import Phase, StopRequest
from ..stopping.signals import Listener
from .deaths import Deaths
from .protection import protect, start_resource_tracker, start_with_signals_blocked
from .shutdown import stop_workers

_SLICE_SECONDS = 0.05
_WEDGED_SECONDS = 0.25


class Workers:
    """``while_waiting(seconds, is_hopeless)`` is called as the run waits for workers, and may raise to end the wait."""

    def __init__(
        self, stop: StopRequest, listener: Listener, timeout: float, while_waiting: Callable[[float, bool], None]
    ) -> None:
        self._stop = stop
        self._listener = listener
        self._timeout = timeout
        self._while_waiting = while_waiting
        self._thread = threading.get_ident()
        self._deaths = Deaths(stop, listener, self._processes)
        # Weak, because torch stops an iterator's workers when the iterator is dropped.
        self._loaders: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()
        self._undo = ExitStack()
        self._has_sigchld = False
        self._slice_began = math.inf
        self._is_wedged = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo:
            self._undo.callback(self._hand_back)
            if signal_handling._SIGCHLD_handler_set:
                self._take_sigchld()
            yield

    def watch(self, iterator: Any, loader: Any) -> None:
        """Take charge of a loader's iterator, which may still be under construction."""
        if hasattr(iterator, "_try_get_data") and iterator not in self._loaders:
            self._loaders[iterator] = weakref.ref(loader)
            iterator._try_get_data = partial(self._try_get_data, weakref.ref(iterator))
            context = getattr(loader, "multiprocessing_context", None) or multiprocessing
            start_resource_tracker(context.get_start_method(), self._listener.signals)

    def start(self, process: Any, start: Callable[[], None]) -> None:
        self._take_sigchld()
        protect(process, self._listener.relay, self._listener.signals)
        try:
            with self._stop.during(Phase.SHIELDED):
                start_with_signals_blocked(process, start, self._listener.signals)
        except (OSError, EOFError) as error:  # a signal to the group has killed the fork server
            self._stop_if_signalled(error)
            raise
        self._started.add(process)
        process.join = partial(self._join, weakref.ref(process))
        # torch's last resort is SIGTERM, which a protected worker survives.
        popen: Any = weakref.proxy(process._popen)
        popen.terminate = lambda: popen.kill()

    def _hand_back(self) -> None:
        for iterator in list(self._loaders):
            del iterator._try_get_data
        for process in list(self._started):
            del process.join
            if process._popen is not None:
                del process._popen.terminate

    def silence(self) -> None:
        """Keep torch from raising for a dead worker in the middle of the shutdown."""
        for iterator in list(self._loaders):
            if getattr(iterator, "_worker_pids_set", False):
                iterator._worker_pids_set = False
                signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]

    def stop(self) -> list[Worker]:
        self.silence()
        running = [iterator for iterator in list(self._loaders) if not getattr(iterator, "_shutdown", True)]
        for iterator in running:
            loader: Any = self._loaders[iterator]()
            if getattr(loader, "_iterator", None) is iterator:
                loader._iterator = None  # persistent workers are started anew on the next use
        return stop_workers(running, self._timeout)

    def kill(self) -> None:
        self.silence()
        for process in self._processes():
            process.kill()

    def _processes(self) -> list[Any]:
        return [process for iterator in list(self._loaders) for process in getattr(iterator, "_workers", ())]

    def _try_get_data(self, reference: "weakref.ref[Any]", timeout: float = MP_STATUS_CHECK_INTERVAL) -> Any:
        """torch's wait for a batch, cut into slices between which a stop is noticed."""
        iterator: Any = reference()
        waited, is_ours = 0.0, threading.get_ident() == self._thread
        while True:
            if is_ours:
                self._slice_began = time.monotonic()
            try:
                # A wait with a limit builds a selector. Sparing it pays for the rest of what we add to a batch.
                limit = None if _has_arrived(iterator) else min(_SLICE_SECONDS, timeout - waited)
                result = type(iterator)._try_get_data(iterator, limit)
            except Exception as error:
                self._stop_if_signalled(error)
                raise
            finally:
                if is_ours:
                    self._slice_began, self._is_wedged = math.inf, False
            waited += _SLICE_SECONDS
            if result[0] or (waited >= timeout and iterator._timeout > 0):
                return result
            if is_ours:
                self._while_waiting(waited, False)
            if waited >= timeout:
                return result

    def _unwedge(self) -> None:
        """A worker that gets stuck while it hands a batch over blocks the main thread where no timeout applies."""
        if not self._is_wedged and time.monotonic() - self._slice_began > _WEDGED_SECONDS:
            self._is_wedged = True
            signal.pthread_kill(self._thread, signal.SIGCHLD)  # ours to handle, and never a press

    def _leave_if_wedged(self) -> None:
        if self._is_wedged and self._slice_began != math.inf:
            self._while_waiting(math.inf, False)

    def _join(self, reference: "weakref.ref[Any]", timeout: float | None = None) -> None:
        """torch's wait for a worker at the end of an epoch, which a stop cuts down to our deadline."""
        process: Any = reference()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while process.exitcode is None and time.monotonic() < deadline and self._stop.waited < self._timeout:
            type(process).join(process, _SLICE_SECONDS)
        type(process).join(process, 0 if process.exitcode is not None else 0.01)

    def _stop_if_signalled(self, error: Exception) -> None:
        self._deaths.await_death(error)
        if threading.get_ident() == self._thread and self._deaths.is_from_signal(error):
            self._while_waiting(math.inf, True)

    def _take_sigchld(self) -> None:
        if self._has_sigchld or not is_main_thread() or not hasattr(signal, "SIGCHLD"):
            return
        self._has_sigchld = True
        self._undo.enter_context(self._deaths.handling_sigchld(first=self._leave_if_wedged))
        self._listener.while_stopping.append(self._unwedge)
        self._undo.callback(self._listener.while_stopping.remove, self._unwedge)


def _has_arrived(iterator: Any) -> bool:
    """Whether a batch is waiting. False where that cannot be told: on Windows, and with a pin-memory thread."""
    pipe = getattr(getattr(iterator, "_data_queue", None), "_reader", None)
    if pipe is None or not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(0))
