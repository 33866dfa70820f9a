"""What a finished, stopped or failed Trainer call leaves behind."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

NamedStep = tuple[str, Callable[[], object]]
Reason = Literal["finished", "interrupted", "terminated", "stalled", "failed"]
Deadline = Literal["stop_timeout", "stall_timeout"]
Outcome = Literal["done", "failed", "abandoned"]
Fate = Literal["left", "killed", "already dead"]


@dataclass(frozen=True)
class ShutdownStep:
    name: str
    outcome: Outcome
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Worker:
    pid: int
    fate: Fate


@dataclass(frozen=True)
class Forced:
    """What ended the wait for a safe point, where this process was then, and which rank or worker held it up."""

    by: Deadline | Literal["Ctrl+C"]
    where: str
    behind: str | None = None

    def __str__(self) -> str:
        cause = "Ctrl+C" if self.by == "Ctrl+C" else f"{self.by} has passed"
        return f"{cause} at {self.where}" + (f"; {self.behind}" if self.behind else "")


@dataclass(frozen=True)
class Report:
    """Why and where a Trainer call ended, and how its shutdown went. It holds text and numbers only."""

    call: str
    reason: Reason
    signal: str | None
    exception: str | None
    epoch: int
    step: int
    checkpoint: str | None
    steps: tuple[ShutdownStep, ...]
    workers: tuple[Worker, ...]
    forced: Forced | None = None

    @property
    def workers_left_in_time(self) -> bool:
        return all(worker.fate != "killed" for worker in self.workers)


# Not an attribute of the Trainer: a pickled Trainer must open where this package is not installed.
_reports: "WeakKeyDictionary[object, Report]" = WeakKeyDictionary()


def last_report(trainer: object) -> Report | None:
    """The report of the trainer's last ``fit``, ``validate``, ``test`` or ``predict``; None before the first."""
    return _reports.get(trainer)


def store_report(trainer: object, report: Report) -> None:
    _reports[trainer] = report


def describe(error: BaseException) -> str:
    """The last line of a traceback. Unlike ``str``, this cannot fail."""
    return "".join(traceback.format_exception_only(error)).strip()
