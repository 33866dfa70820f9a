"""Users' tests replace ``time.monotonic`` and ``time.perf_counter`` to script their readings. These take none away."""

import time


def monotonic() -> float:
    return time.monotonic_ns() / 1e9


def perf_counter() -> float:
    return time.perf_counter_ns() / 1e9
