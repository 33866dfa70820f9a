"""A request to stop, and the rules for when it may become an exception.

Raising from a signal handler is the obvious way to stop, and it fails twice over: an exception raised in an at-fork
handler or a ``__del__`` is printed and dropped, and one raised in ``optimizer.step`` leaves half the tensors updated.
So a signal only leaves a request here, and the loops pick it up at a safe point. Only a user who insists gets the
exception on the spot. This module keeps the state; it touches no signal handler.
"""

import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

REPEAT_SECONDS = 1.0
ANSWER_SECONDS = 2.0


class Phase(Enum):
    STARTING = auto()  # nothing to protect yet: any request raises on the spot
    WORKING = auto()  # only a repeated Ctrl+C raises on the spot
    SHIELDED = auto()  # our own bookkeeping: nothing raises


class StopRequest:
    def __init__(self, sigterm_exception: type[SystemExit], clock: Callable[[], float] = time.monotonic) -> None:
        self._sigterm_exception = sigterm_exception
        self._clock = clock
        self._pressed_at = -math.inf
        self._insisted_at: float | None = None
        self.phase = Phase.SHIELDED
        self.signal: int | None = None
        self.requested_at = math.inf
        self.presses = 0
        self.repeat_signal: int | None = None  # what a launcher turns the presses after the first into
        self.cause: BaseException | None = None
        self.raised: BaseException | None = None
        self.ending = False
        self.given_up = False
        self.notices: deque[str] = deque()
        self.on_news: Callable[[], None] = lambda: None

    @property
    def waited(self) -> float:
        """Seconds since the request; negative while there is none."""
        return self._clock() - self.requested_at

    def receive(self, signum: int) -> None:
        """Take a signal that was sent to this process."""
        is_ctrl_c = signum == signal.SIGINT or (self.presses > 0 and signum == self.repeat_signal)
        is_press = is_ctrl_c and self._clock() - self._pressed_at >= REPEAT_SECONDS
        self.hear(signum, self.presses + is_press)

    def hear(self, signum: int, presses: int = 0) -> bool:
        """Take word of a signal from a worker, a launcher or a rank. Returns whether it was news."""
        presses = max(presses, int(signum == signal.SIGINT))
        if self.signal is not None and presses <= self.presses:
            return False
        if self.signal is None:
            self.requested_at, self.signal = self._clock(), signum
        if presses:
            self._count_press(presses)
        else:
            self.notices.append(f"{signal.Signals(signum).name}: {self._plan()}.")
        self.on_news()
        return True

    def _count_press(self, presses: int) -> None:
        now = self._clock()
        self.presses, self._pressed_at = presses, now
        if presses == 1:
            sooner = "skip the current step" if self.ending else "stop at once, unsaved"
            self.notices.append(f"Ctrl+C: {self._plan()}. Press again to {sooner}.")
        elif self._insisted_at is None:
            self._insisted_at = now
        elif now - self._insisted_at >= ANSWER_SECONDS:
            self.given_up = True

    def _plan(self) -> str:
        if self.ending:
            return "already shutting down"
        return "stopping" if self.phase is Phase.STARTING else "stopping after this step"

    @property
    def is_urgent(self) -> bool:
        """Whether the main thread should raise wherever it is."""
        if self.phase is Phase.STARTING and self.signal is not None and self.raised is None:
            return True
        return self.phase is not Phase.SHIELDED and self._insisted_at is not None

    def answer(self) -> None:
        """Note that the program has reacted to the last press."""
        self._insisted_at = None

    def exception(self) -> BaseException:
        """The exception that ends the call for this request."""
        assert self.signal is not None
        if self.signal == signal.SIGINT or self._insisted_at is not None:
            self.raised = KeyboardInterrupt()
        else:
            hung_up = self.signal == getattr(signal, "SIGHUP", None)
            self.raised = self._sigterm_exception(128 + (self.signal if hung_up else int(signal.SIGTERM)))
        if self.cause is not None and not self.ending:
            self.raised.__cause__ = self.cause
        self.answer()
        return self.raised

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before
