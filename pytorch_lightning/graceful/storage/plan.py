"""How a Trainer call begins, as a value. Rank 0 makes it before anything is loaded, and all ranks carry it out."""

from dataclasses import dataclass, field
from enum import Enum, auto

from .header import Header
from .records import RunRecord


class FitKind(Enum):
    NEW = auto()
    CONTINUATION = auto()
    BRANCH = auto()
    FINISHED_BEFORE = auto()
    """An earlier life of the script has done this ``fit``, and was ended in a later one."""


@dataclass(frozen=True)
class ResumePlan:
    kind: FitKind = FitKind.NEW
    path: str | None = None
    header: Header | None = None
    record: RunRecord | None = None
    own_files: list[str] = field(default_factory=list)
    """The continued run's stop checkpoints, autosaves and requeue files."""
    later: str | None = None
    """A file from the end that a limit gave the run's last life, after the chosen one."""
    moves_back: bool = False
    """Whether the run goes on in its recorded directories, although the script now names others."""
    asks_lightning: bool = False
    """Whether Lightning's own choice of a file counts, unless it is among the ``forbidden`` requeue files."""
    forbidden: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class CannotResume(OSError):
    """There is a run to continue, and none of its checkpoints can be loaded. Starting anew could waste days."""
