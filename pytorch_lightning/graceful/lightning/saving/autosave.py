"""When the next autosave is due."""

from collections.abc import Callable
from typing import Literal

from ...base.clock import monotonic

_SHORTEST_AUTOMATIC_INTERVAL = 60.0
_SHARE_OF_THE_RUN = 0.01
_MOST_BATCHES_UNASKED = 1000


class Schedule:
    """Rank 0's clock decides. It tells the others how many batches to go on for, so that most steps wait for nobody."""

    def __init__(
        self,
        interval: float | Literal["auto"],
        broadcast: Callable[[int], int] | None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._interval, self._broadcast, self._clock = interval, broadcast, clock
        self._saved_at = self._asked_at = clock()
        self._pause = 0.0
        self._granted = self._left = 1

    @property
    def seconds_left(self) -> float:
        automatic = max(_SHORTEST_AUTOMATIC_INTERVAL, self._pause / _SHARE_OF_THE_RUN)
        return self._saved_at + (automatic if self._interval == "auto" else self._interval) - self._clock()

    def save_if_due(self, save: Callable[[], None], *, is_writing: bool = False) -> None:
        """Called between two steps on every rank. No save is due while rank 0 ``is_writing`` the last one."""
        if self._is_due(is_writing=is_writing):
            began = self._clock()
            save()
            self._saved_at = self._asked_at = self._clock()
            self._pause = self._saved_at - began

    def add_pause(self, seconds: float) -> None:
        """Counts time for which the last save held training up after it had returned."""
        self._pause += seconds

    def _is_due(self, *, is_writing: bool) -> bool:
        if self._broadcast is None:
            return not is_writing and self.seconds_left <= 0
        self._left -= 1
        if self._left > 0:
            return False
        now, seconds_left = self._clock(), self.seconds_left
        half_way = seconds_left / 2 * self._granted / max(now - self._asked_at, 1e-6)
        batches = max(1, int(min(half_way, 2 * self._granted, _MOST_BATCHES_UNASKED)))
        granted, self._asked_at = self._broadcast(0 if seconds_left <= 0 and not is_writing else batches), now
        self._granted = self._left = max(1, granted)
        return granted == 0
