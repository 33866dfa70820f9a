"""Lets a continued run log on where its checkpoint was taken. Only rank 0 logs, and none of this may fail a run."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from ....base.log import note_swallowed, swallowing
from ....storage.log_position import Authorship, LogHistory, LogPosition, public_positions
from .csv_log import CsvLog
from .files import FileLog
from .log import Log
from .services import MlflowLog, WandbLog
from .tensorboard_log import TensorBoardLog

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

__all__ = [
    "LogHistory",
    "begin_logs",
    "continue_logs",
    "end_logs",
    "log_positions",
    "log_roots",
    "public_positions",
    "relocate_logs",
    "rewind_logs",
    "rewound_loggers",
    "version_directories",
]

_KINDS: dict[str, type[Log]] = {
    "CSVLogger": CsvLog,
    "TensorBoardLogger": TensorBoardLog,
    "MLFlowLogger": MlflowLog,
    "WandbLogger": WandbLog,
}
_Entry = TypeVar("_Entry", LogPosition, Authorship)


def version_directories(trainer: "Trainer") -> list[str]:
    """Where earlier lives may have put ``checkpoints/``, which the first logger decides unless the script does."""
    if trainer.loggers and (log := _logs(trainer)[0]):
        with _tolerating(log, "look for earlier runs of"):
            return log.earlier_directories()
    return []


def log_positions(trainer: "Trainer") -> list[LogPosition]:
    """How far each logger has come. Without a position, a continued run logs as a new one does."""
    if not trainer.is_global_zero:  # a survivor, whose file shows the version by where it lies
        return [LogPosition(kind=log.kind) for log in _logs(trainer) if isinstance(log, FileLog)]
    positions: list[LogPosition] = []
    for log in filter(None, _logs(trainer)):
        with swallowing(f"note the position of the {type(log.logger).__name__}"):
            if position := log.position():
                positions.append({"kind": log.kind, **position})
    return positions


def log_roots(trainer: "Trainer") -> list[str | None]:
    """Each logger's ``save_dir``, or None for a logger whose log is not files that we know."""
    return [os.fspath(log.logger.save_dir) if isinstance(log, FileLog) else None for log in _logs(trainer)]


def relocate_logs(trainer: "Trainer", roots: Sequence[str | None]) -> None:
    """Gives the loggers the run's old ``log_roots``. ``continue_logs`` then gives them their old versions."""
    logs = [log for log in _logs(trainer) if isinstance(log, FileLog)]
    for log, root in zip(logs, [root for root in roots if root is not None], strict=False):
        with _tolerating(log, "move"):
            log.relocate(root)


def continue_logs(trainer: "Trainer", positions: Sequence[LogPosition], directory: str) -> None:
    """Gives the loggers their old versions, before any is used. ``directory`` is the checkpoint's."""
    for log, position in _pairs(trainer, positions):
        if position is not None:
            with _tolerating(log, "continue"):
                log.adopt(position, directory)


def begin_logs(trainer: "Trainer", history: LogHistory) -> LogHistory:
    """Notes which logs a new run writes."""
    return rewind_logs(trainer, [], history)


def rewind_logs(trainer: "Trainer", positions: Sequence[LogPosition], history: LogHistory) -> LogHistory:
    """Sets aside what the run logged after the positions, since it is about to log that again."""
    if not trainer.is_global_zero:
        return history
    logs: list[Authorship] = []
    pairs = zip(_pairs(trainer, positions), _pairs(trainer, history.get("logs", [])), strict=True)
    for (log, position), (_, old) in pairs:
        if not isinstance(log, FileLog):
            continue
        new = Authorship()
        if position is not None and log.can_rewind(position):
            with _tolerating(log, "rewind"):
                is_same_log = old is not None and old.get("version") in (position["version"], log.version)
                new = {**log.rewind(position, old if old and is_same_log else {}), "version": log.version}
        elif log.has_started:
            with swallowing(f"note what the {type(log.logger).__name__} writes"):
                new = {**log.begin(), "version": log.version}
        logs.append({**new, "kind": log.kind})
    return LogHistory(logs=logs)


def end_logs(trainer: "Trainer", history: LogHistory) -> LogHistory:
    """Notes where a stopped or failed fit call ended, so that what a ``test`` logs after it is never set aside."""
    logs = list(history.get("logs", []))
    if not (trainer.is_global_zero and logs):
        return history
    for log, old in _pairs(trainer, history["logs"]):
        with swallowing(f"note the end of the {type(log.logger).__name__}"):
            if old and isinstance(log, FileLog) and log.has_started and old.get("version") == log.version:
                logs[logs.index(old)] = {**log.end(old), "kind": log.kind, "version": log.version}
    return LogHistory(logs=logs)


def rewound_loggers(trainer: "Trainer", positions: Sequence[LogPosition]) -> list[object]:
    """The loggers that go on from their positions."""
    return [
        log.logger
        for log, position in _pairs(trainer, positions)
        if position is not None and (not isinstance(log, FileLog) or log.can_rewind(position))
    ]


def _logs(trainer: "Trainer") -> list[Log | None]:
    """One for each logger. Classes are matched by name, since Lightning has two copies of each."""
    logs: list[Log | None] = []
    for logger in trainer.loggers:
        names = [cls.__name__ for cls in type(logger).__mro__ if "lightning" in cls.__module__]
        logs.append(next((_KINDS[name](logger, trainer) for name in names if name in _KINDS), None))
    return logs


def _pairs(trainer: "Trainer", entries: Sequence[_Entry]) -> Iterator[tuple[Log, _Entry | None]]:
    """Pairs them in their order within each kind, so that the script may gain or lose a logger of another kind."""
    unused = list(entries)
    for log in filter(None, _logs(trainer)):
        entry = next((entry for entry in unused if entry.get("kind") == log.kind), None)
        if entry is not None:
            unused.remove(entry)
        yield log, entry


@contextmanager
def _tolerating(log: Log, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        what = f"{action} the {type(log.logger).__name__}"
        note_swallowed(error, what)
        warnings.warn(f"Could not {what} ({error!r}). A continued run's log may repeat or lack steps.", stacklevel=1)
