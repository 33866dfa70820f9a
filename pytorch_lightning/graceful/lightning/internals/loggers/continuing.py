"""Lets a continued run log on where its checkpoint was taken. Only rank 0 logs, and none of this may fail a run."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .files import CsvLog, TensorBoardLog
from .log import Log, LogPosition
from .services import MlflowLog, WandbLog

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_KINDS: dict[str, type[Log]] = {
    "CSVLogger": CsvLog,
    "TensorBoardLogger": TensorBoardLog,
    "MLFlowLogger": MlflowLog,
    "WandbLogger": WandbLog,
}


def version_directories(trainer: "Trainer") -> list[str]:
    """Where earlier lives may have put ``checkpoints/``, which the first logger decides unless the script does."""
    for log in _logs(trainer)[:1]:
        with _tolerating(log, "look for earlier runs of"):
            return [] if log is None else log.earlier_directories()
    return []


def mark_logs(trainer: "Trainer") -> list[LogPosition]:
    """How far each logger has come. Without a mark, a continued run logs as a new one does."""
    marks: list[LogPosition] = []
    for log in _logs(trainer) if trainer.is_global_zero else ():
        with _tolerating(log, "note the progress of"):
            if log is not None and (mark := log.mark()):
                marks.append({"kind": type(log).__name__, **mark})
    return marks


def continue_logs(trainer: "Trainer", marks: Sequence[LogPosition], directory: str) -> None:
    """Before any logger is used. ``directory`` is the checkpoint's, or a version directory that holds it."""
    for log, mark in _pairs(trainer, marks):
        with _tolerating(log, "continue"):
            log.adopt(mark, directory)


def rewind_logs(trainer: "Trainer", marks: Sequence[LogPosition]) -> None:
    """Once the run is restored: drops what was logged after the marks, since it is about to be logged again."""
    for log, mark in _pairs(trainer, marks) if trainer.is_global_zero else ():
        with _tolerating(log, "rewind"):
            log.rewind(mark)


def rewound_loggers(trainer: "Trainer", marks: Sequence[LogPosition]) -> list[object]:
    return [log.logger for log, _ in _pairs(trainer, marks)]


def _logs(trainer: "Trainer") -> list[Log | None]:
    """By name, since Lightning has two copies of each class."""
    logs: list[Log | None] = []
    for logger in trainer.loggers:
        names = [cls.__name__ for cls in type(logger).__mro__ if "lightning" in cls.__module__]
        logs.append(next((_KINDS[name](logger, trainer) for name in names if name in _KINDS), None))
    return logs


def _pairs(trainer: "Trainer", marks: Sequence[LogPosition]) -> Iterator[tuple[Log, LogPosition]]:
    """In their order within each kind, so that the script may gain or lose a logger of another kind."""
    unused = list(marks)
    for log in filter(None, _logs(trainer)):
        with suppress(StopIteration):
            mark = next(mark for mark in unused if mark.get("kind") == type(log).__name__)
            unused.remove(mark)
            yield log, mark


@contextmanager
def _tolerating(log: Log | None, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = type(log and log.logger).__name__
        message = f"Could not {action} the {name} ({error!r}). A continued run's log may repeat or lack steps."
        warnings.warn(message, stacklevel=1)
