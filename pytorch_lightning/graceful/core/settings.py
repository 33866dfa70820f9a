"""The choices that one run is made with."""

from typing import Literal, NamedTuple

OnInterrupt = Literal["raise", "return", "exit"]


class Settings(NamedTuple):
    on_interrupt: OnInterrupt = "raise"
    checkpoint: bool = True
    worker_timeout: float = 1.0
    rank_timeout: float = 60.0
