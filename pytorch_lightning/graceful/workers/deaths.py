"""Tells the death of a worker that a stop signal has caused from any other, which stays torch's error."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import connection
from types import FrameType
from typing import Any

from torch.utils.data._utils import signal_handling

from ..stopping.request import StopRequest
from ..stopping.signals import Listener
from .shutdown import FORK_SERVER_GONE

# A lost connection to a dying worker can be noticed before its death is.
_DEATH_LAG_SECONDS = 0.2
_DIED_STARTING = 1


class Deaths:
    def __init__(self, stop: StopRequest, listener: Listener, processes: Callable[[], list[Any]]) -> None:
        self._listener = listener
        self._stop = stop
        self._processes = processes

    def await_death(self, error: Exception) -> None:
        if isinstance(error, OSError | EOFError):
            connection.wait([process.sentinel for process in self._processes()], _DEATH_LAG_SECONDS)

    def is_from_signal(self, error: Exception) -> bool:
        """For an error that came while a worker was started or waited for."""
        return self._blame_signal(error, innocent_codes={0, _DIED_STARTING, FORK_SERVER_GONE})

    def _blame_signal(self, error: Exception, innocent_codes: set[int]) -> bool:
        """Whether workers died of a stop signal. Only a recorded signal or a death by SIGINT proves that."""
        self._listener.read()
        codes = {process.exitcode for process in self._processes()} - {None}
        if codes - innocent_codes - {-signum for signum in self._listener.signals}:
            return False
        if -signal.SIGINT in codes:
            self._stop.hear(signal.SIGINT)
        if self._stop.signal is None:
            return False
        self._stop.cause = self._stop.cause or error
        return True

    @contextmanager
    def handling_sigchld(self, first: Callable[[], None]) -> Iterator[None]:
        """Stand in front of torch's SIGCHLD handler, which raises wherever the main thread happens to be."""
        before, was_set = signal.getsignal(signal.SIGCHLD), signal_handling._SIGCHLD_handler_set
        # Stock Lightning removes the handler behind torch's back, so torch's own flag cannot be trusted.
        signal_handling._SIGCHLD_handler_set = False
        signal_handling._set_SIGCHLD_handler()
        torch_handler: Any = signal.getsignal(signal.SIGCHLD)

        def handler(signum: int, frame: FrameType | None) -> None:
            first()
            try:
                torch_handler(signum, frame)
            except RuntimeError as error:
                if not self._stop.ending and not self._blame_signal(error, innocent_codes={0}):
                    raise

        signal.signal(signal.SIGCHLD, handler)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGCHLD) is handler:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL if before is None else before)
                signal_handling._SIGCHLD_handler_set = was_set
