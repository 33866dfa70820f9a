"""Tells the numbers that belong to this process, such as times, from those that training has worked out."""

import os
import time
from typing import NamedTuple

from ...base.clock import monotonic
from ..changes import Kind, Path

_YEAR = 365 * 86400
_LONGEST_LIMIT = 7 * 86400


class Moment(NamedTuple):
    date: float
    uptime: float


def now() -> Moment:
    return Moment(time.time(), monotonic())


_IMPORTED = now()


def looks_like_time(number: float, earliest: Moment = _IMPORTED) -> bool:
    """Whether it may be the process id, or the reading of a clock that was taken since ``earliest``."""
    latest = now()
    if isinstance(number, float):
        return abs(number - latest.date) < _YEAR or earliest.uptime <= number <= latest.uptime
    dates = (earliest.date - 1 <= number / unit <= latest.date for unit in (1, 10**3, 10**9) if abs(number) < 2**64)
    return _is_process_id(number) or any(dates) or earliest.uptime * 1e9 <= number <= latest.uptime * 1e9


def _is_process_id(number: float) -> bool:
    return type(number) is int and number == os.getpid() > 1000


def _may_be_deadline(number: float, earliest: Moment) -> bool:
    return isinstance(number, float) and not number.is_integer() and 0 <= number - earliest.uptime < _LONGEST_LIMIT


class _Reading(NamedTuple):
    number: float
    earliest: Moment
    kind: Kind


class ClockFinder:
    """Sees an object's numbers at each scan. Any sum can come near a clock once, but it does not keep pace with it."""

    def __init__(self) -> None:
        self.last_seen = now()
        self._numbers: dict[Path, float] | None = None
        self._readings: dict[Path, _Reading] = {}
        self._have_changed: set[Path] = set()

    @property
    def found(self) -> dict[Path, Kind]:
        return {path: reading.kind for path, reading in self._readings.items()}

    def skip_next_changes(self) -> None:
        """For numbers that were restored, which come from no clock."""
        self._numbers = None

    def see(self, numbers: dict[Path, float]) -> None:
        earliest, self.last_seen = self.last_seen, now()
        before, self._numbers = numbers if self._numbers is None else self._numbers, numbers
        for path, number in numbers.items() - before.items():
            earlier, is_first_change = self._readings.pop(path, None), path not in self._have_changed
            self._have_changed.add(path)
            may_be_deadline = (path not in before or earlier is not None) and _may_be_deadline(number, earliest)
            if not (looks_like_time(number, earliest) or may_be_deadline):
                continue
            if is_first_change and path in before and looks_like_time(before[path]):  # the script set it from the clock
                earlier = _Reading(before[path], _IMPORTED, Kind.MAYBE_CLOCK)
            if _is_process_id(number) or (earlier is not None and self._has_kept_pace(number, earlier)):
                self._readings[path] = _Reading(number, earliest, Kind.CLOCK)
            elif earlier is None or looks_like_time(number, earliest):
                self._readings[path] = _Reading(number, earliest, Kind.MAYBE_CLOCK)

    def _has_kept_pace(self, number: float, earlier: _Reading) -> bool:
        if isinstance(number, int):  # it has been within the span of a scan both times
            return number > earlier.number
        return 0 < number - earlier.number <= self.last_seen.uptime - earlier.earliest.uptime
