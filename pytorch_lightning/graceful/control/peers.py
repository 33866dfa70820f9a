"""What a run asks of the other ranks, and the answers where there are none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Protocol, TypeVar

from ..base.report import Deadline
from .request import StopRequest

T = TypeVar("T")


class Point(Enum):
    TRAINING = auto()  # before an epoch, a training batch or an evaluation
    EVALUATED_BATCH = auto()
    END_OF_EVALUATION = auto()


class Peers(Protocol):
    label: str  # starts a line that every rank prints
    seconds_to_step: float  # once a stop is due: how long the accumulation still takes

    @property
    def progress(self) -> int:
        """Changes when any rank makes some."""

    def joined(self) -> AbstractContextManager[None]:
        """Spans the call, its shutdown included."""

    def launch(self, work: Callable[[], T]) -> T: ...

    def together(self, step: Callable[[], T]) -> T:
        """Do ``step``, which has no collective, on every rank. Returns on all of them, or raises on all of them.

        A rank raises its own error, or else ``FailedElsewhereError``. What ends the run is raised without a vote.
        """

    def collect(self, payload: bytes) -> list[bytes]:
        """Every rank's payload on rank 0, and an empty list on the others. Raises on all ranks or on none."""

    def is_stop_due(self, point: Point, seconds_to_step: float = 0) -> bool:
        """Whether a stop is requested, and every rank gets this same answer at this point."""

    def is_stop_due_at_the_end(self) -> bool: ...

    def have_all_lost_their_batch(self, error: Exception) -> bool:
        """This rank cannot fetch its batch. If none can, they are all still at the safe point before it."""

    def raise_if_abandoned(self) -> None:
        """Raise if the run cannot go on because of what happened elsewhere."""

    def fail(self, error: BaseException) -> BaseException:
        """Tell the others. Returns the exception that the call ends with, since ``error`` may be only a symptom."""

    def apart(self) -> AbstractContextManager[None]:
        """For work that only some ranks have to do. Its safe points do not count."""

    def before_release(self, action: Callable[[], None]) -> None:
        """Has ``action`` called, on any thread, just before the collectives are aborted."""

    def release(self) -> None:
        """This rank skips some of its collectives, so nobody may wait in one any more."""

    def inquire(self, deadline: Deadline) -> bool:
        """Have all ranks find out who is behind, and then force their runs. False if there is nobody to ask."""

    def abandon(self, is_patient: bool) -> None:
        """This process is about to be ended from another thread."""


class Alone:
    label, progress, seconds_to_step = "", 0, 0.0

    def __init__(self, request: StopRequest) -> None:
        self._request = request

    def joined(self) -> AbstractContextManager[None]:
        return nullcontext()

    def launch(self, work: Callable[[], T]) -> T:
        self._request.begin_starting()
        return work()

    def together(self, step: Callable[[], T]) -> T:
        return step()

    def collect(self, payload: bytes) -> list[bytes]:
        return [payload]

    def is_stop_due(self, point: Point, seconds_to_step: float = 0) -> bool:
        self.seconds_to_step = seconds_to_step
        return self._request.is_made and point is not Point.END_OF_EVALUATION

    def is_stop_due_at_the_end(self) -> bool:
        return self._request.is_made

    def have_all_lost_their_batch(self, error: Exception) -> bool:
        return True

    def raise_if_abandoned(self) -> None:
        pass

    def fail(self, error: BaseException) -> BaseException:
        return error

    def apart(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_release(self, action: Callable[[], None]) -> None:
        pass

    def release(self) -> None:
        pass

    def inquire(self, deadline: Deadline) -> bool:
        return False

    def abandon(self, is_patient: bool) -> None:
        pass
