"""A request to stop, and the rules for when it may become an exception.

Raising from a signal handler is the obvious way to stop, and it fails twice over: an exception raised in an at-fork
handler or a ``__del__`` is printed and dropped, and one raised in ``optimizer.step`` leaves half the tensors updated.
So a signal only leaves a request here, and the loops pick it up at a safe point. Only a user who insists, or a
deadline, gets the exception on the spot. This module keeps the state; it touches no signal handler.
"""

import math
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto

from ..base.clock import monotonic
from ..base.errors import StalledError
from ..base.process import KEYS, STOP_SIGNALS
from ..base.report import Forced
from ..base.stacks import place_of

REPEAT_SECONDS = 1.0
ANSWER_SECONDS = 2.0


def exit_with(kind: type[SystemExit], status: object) -> SystemExit:
    """Lightning's ``SIGTERMException`` takes a status in some versions and refuses one in others."""
    error = kind()
    SystemExit.__init__(error, status)
    return error


class _Phase(Enum):
    STARTING = auto()  # nothing to protect yet: any request raises on the spot
    WORKING = auto()  # only a forced request raises on the spot
    SHIELDED = auto()  # our own bookkeeping: nothing raises


class StopRequest:
    """Others read its fields, and change them only through its methods."""

    def __init__(
        self,
        sigterm_exception: type[SystemExit],
        will_save: Callable[[], bool] = bool,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._sigterm_exception = sigterm_exception
        self._will_save = will_save
        self._on_news: Callable[[], object] = bool
        self._repeat_signal: int | None = None
        self._clock = clock
        self._requested_at = math.inf
        self._pressed_at = -math.inf
        self._insisted_at = math.inf
        self._insistence: Forced | None = None
        self._cause: BaseException | None = None
        self.thread = threading.get_ident()
        self._phase = _Phase.SHIELDED
        self.is_made = False
        self.signal: int | None = None
        self.presses = 0
        self.forced: Forced | None = None
        self.raised: BaseException | None = None
        self.is_ending = False
        self.notices: deque[str] = deque()

    @property
    def waited(self) -> float:
        """Seconds since the request; negative while there is none."""
        return self._clock() - self._requested_at

    def share(self, on_news: Callable[[], object], repeat_signal: int | None = None) -> None:
        """Have other processes told. ``repeat_signal`` is what their launcher turns a further press into."""
        self._on_news, self._repeat_signal = on_news, repeat_signal

    def receive(self, signum: int) -> None:
        """Take a signal that was sent to this process."""
        is_key = signum in KEYS or (self.presses > 0 and signum == self._repeat_signal)
        is_press = is_key and self._clock() - self._pressed_at >= REPEAT_SECONDS
        self.hear(signum, self.presses + is_press)

    def hear(self, signum: int, presses: int = 0) -> bool:
        """Take word of a signal from a worker, a launcher or a rank. Returns whether it was news."""
        presses = max(presses, int(signum in KEYS))
        if self.signal is not None and presses <= self.presses:
            return False
        if self.signal is None:
            self._requested_at, self.signal, self.is_made = self._clock(), signum, True
        if presses:
            self.presses, self._pressed_at = presses, self._clock()
        if presses > 1:
            self.force(Forced("Ctrl+C", place_of(self.thread)))
        else:
            self.notices.append(self._plan(KEYS.get(signum, "Ctrl+C") if presses else signal.Signals(signum).name))
        self._on_news()
        return True

    def _plan(self, name: str) -> str:
        if self.is_ending:
            plan, sooner = "already shutting down", "skip the current step"
        elif self._phase is _Phase.STARTING:
            plan, sooner = "stopping", "stop at once"
        elif self._will_save():
            plan, sooner = "stopping after this step", "stop at once, unsaved"
        else:
            plan, sooner = "stopping after this step, without a checkpoint", "stop at once"
        return f"{name}: {plan}." + (f" Press again to {sooner}." if self.presses else "")

    def settle_on(self, signum: int) -> None:
        """Ranks may have had different signals. The first one counts for all."""
        self.hear(signum)
        self.signal = signum

    def note_cause(self, error: BaseException) -> None:
        """``error`` is what the signal did to a worker or to a program that reads data."""
        self._cause = self._cause or error

    def note_forced(self, how: Forced) -> None:
        self.forced = self.forced or how

    def force(self, how: Forced) -> None:
        """Wait no longer for a safe point, or for the current step of the shutdown."""
        self.note_forced(how)
        self._insistence = how
        self._insisted_at = min(self._insisted_at, self._clock())

    @property
    def is_urgent(self) -> bool:
        """Whether the main thread should raise wherever it is."""
        if self._phase is _Phase.STARTING and self.signal is not None and self.raised is None:
            return True
        return self._phase is not _Phase.SHIELDED and self._insistence is not None

    def raise_if_urgent(self) -> None:
        if self.is_urgent:
            raise self.take_exception()

    @property
    def unanswered(self) -> Forced | None:
        """What the main thread has had its time to react to. After Ctrl+C, it takes one more press to give up."""
        insistence = self._insistence
        now = self._pressed_at if insistence is not None and insistence.by == "Ctrl+C" else self._clock()
        return insistence if now - self._insisted_at >= ANSWER_SECONDS else None

    def answer(self) -> None:
        """Note that the program has reacted to the last press or deadline."""
        self._insisted_at, self._insistence = math.inf, None

    def take_exception(self) -> BaseException:
        """The exception for the caller to raise, which answers the request."""
        self.raised = self.exception()
        self.answer()
        return self.raised

    def exception(self) -> BaseException:
        forced = self._insistence or self.forced
        error: BaseException
        if forced is not None and forced.by == "stall_timeout":
            error = StalledError(str(forced))
        elif self.signal == signal.SIGINT or (forced is not None and forced.by == "Ctrl+C"):
            error = KeyboardInterrupt()
        else:
            signum = self.signal if self.signal is not None and self.signal in STOP_SIGNALS else signal.SIGTERM
            error = exit_with(self._sigterm_exception, 128 + signum)
        if self._cause is not None and not self.is_ending:
            error.__cause__ = self._cause
        return error

    # What the main thread is doing, which decides what may interrupt it

    @property
    def is_shielded(self) -> bool:
        return self._phase is _Phase.SHIELDED

    def begin_starting(self) -> None:
        """Raises for a request that has come before."""
        self._phase = _Phase.STARTING
        self.raise_if_urgent()

    def begin_working(self) -> None:
        self._phase = _Phase.WORKING

    def shield(self) -> None:
        self._phase = _Phase.SHIELDED

    def begin_ending(self) -> None:
        self._phase, self.is_ending = _Phase.SHIELDED, True

    def working(self) -> AbstractContextManager[None]:
        return self._during(_Phase.WORKING)

    def shielded(self) -> AbstractContextManager[None]:
        return self._during(_Phase.SHIELDED)

    @contextmanager
    def _during(self, phase: _Phase) -> Iterator[None]:
        before, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = before
