"""What a finished, stopped or failed Trainer call leaves behind."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

NamedStep = tuple[str, Callable[[], object]]
Reason = Literal["finished", "interrupted", "terminated", "failed"]
Outcome = Literal["done", "failed", "abandoned"]
Fate = Literal["left", "killed", "already dead"]


@dataclass(frozen=True)
class Step:
    name: str
    outcome: Outcome
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Worker:
    pid: int
    fate: Fate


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
    steps: tuple[Step, ...]
    workers: tuple[Worker, ...]

    @property
    def workers_left_in_time(self) -> bool:
        return all(worker.fate != "killed" for worker in self.workers)


# Not an attribute of the Trainer: a pickled Trainer must open where this package is not installed.
_reports: "WeakKeyDictionary[Any, Report]" = WeakKeyDictionary()


def last_report(trainer: Any) -> Report | None:
    """The report of the trainer's last ``fit``, ``validate``, ``test`` or ``predict``; None before the first."""
    return _reports.get(trainer)


def store_report(trainer: Any, report: Report) -> None:
    _reports[trainer] = report


def describe(error: BaseException) -> str:
    """The last line of a traceback. Unlike ``str``, this cannot fail."""
    return "".join(traceback.format_exception_only(error)).strip()
