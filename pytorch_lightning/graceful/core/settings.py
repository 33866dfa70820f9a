"""The choices that one run is made with."""

from dataclasses import dataclass
from typing import Literal

OnInterrupt = Literal["raise", "return", "exit"]


@dataclass(frozen=True)
class Settings:
    on_interrupt: OnInterrupt = "raise"
    checkpoint: bool = True
    worker_timeout: float = 1.0
    rank_timeout: float = 60.0
