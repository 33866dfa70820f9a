"""The attributes and generators of some objects at one moment."""

from dataclasses import dataclass, field

from ..changes import Changes, Kind, Path
from .signatures import Observed
from .walk import Found


@dataclass
class Scan:
    """It refers to the user's objects, so it must not outlive the call that asked for it. ``KeptScan`` may."""

    found: Found = field(default_factory=Found)
    attributes: dict[Path, Observed] = field(default_factory=dict)
    states: Changes = field(default_factory=dict)
    """Those of the generators, and notes on what could not be read."""
    clocks: dict[Path, Kind] = field(default_factory=dict)
