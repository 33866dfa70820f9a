"""When the next autosave is due."""

import time
from collections.abc import Callable
from typing import Literal

_SHORTEST_AUTOMATIC_INTERVAL = 60.0
_SHARE_OF_THE_RUN = 0.01
_MOST_BATCHES_UNASKED = 1000


class Schedule:
    """Rank 0's clock decides. It tells the others how many batches to go on for, so that most steps wait for nobody."""

    def __init__(self, interval: float | Literal["auto"], broadcast: Callable[[int], int] | None) -> None:
        self._interval, self._broadcast = interval, broadcast
        self._asked_at = time.monotonic()
        self._granted = self._left = 1
        self._note_save(0)

    def save_if_due(self, save: Callable[[], None]) -> None:
        if self._is_due():
            began = time.monotonic()
            save()
            self._note_save(time.monotonic() - began)

    def _note_save(self, seconds: float) -> None:
        automatic = max(_SHORTEST_AUTOMATIC_INTERVAL, seconds / _SHARE_OF_THE_RUN)
        self._asked_at = time.monotonic()
        self._due_at = self._asked_at + (automatic if self._interval == "auto" else self._interval)

    def _is_due(self) -> bool:
        if self._broadcast is None:
            return time.monotonic() >= self._due_at
        self._left -= 1
        if self._left > 0:
            return False
        now = time.monotonic()
        half_way = (self._due_at - now) / 2 * self._granted / max(now - self._asked_at, 1e-6)
        wanted = 0 if now >= self._due_at else max(1, int(min(half_way, 2 * self._granted, _MOST_BATCHES_UNASKED)))
        granted, self._asked_at = self._broadcast(wanted), now
        self._granted = self._left = max(1, granted)
        return granted == 0
