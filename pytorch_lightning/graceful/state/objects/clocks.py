"""Tells the numbers that belong to this process, such as times, from those that training has worked out."""

import os
import time
from typing import NamedTuple

_YEAR = 365 * 86400
_LONGEST_LIMIT = 7 * 86400


class Moment(NamedTuple):
    date: float
    uptime: float


def now() -> Moment:
    return Moment(time.time(), time.monotonic())


def is_of_this_process(number: float, earliest: Moment, latest: Moment) -> bool:
    """A process id, or the reading of a clock, for a number that was set between the two moments.

    Any sum or count can be near the uptime, but hardly within so short a span.
    """
    if isinstance(number, float):
        return abs(number - latest.date) < _YEAR or earliest.uptime <= number <= latest.uptime
    dates = (earliest.date - 1 <= number / unit <= latest.date for unit in (1, 10**3, 10**9) if abs(number) < 2**64)
    return number == os.getpid() > 1000 or any(dates) or earliest.uptime * 1e9 <= number <= latest.uptime * 1e9


def may_be_deadline(number: object, earliest: Moment) -> bool:
    return isinstance(number, float) and not number.is_integer() and 0 <= number - earliest.uptime < _LONGEST_LIMIT
