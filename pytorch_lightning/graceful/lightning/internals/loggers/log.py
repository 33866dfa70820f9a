"""What it takes to continue one logger's log."""

import posixpath
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypedDict

from fsspec.core import url_to_fs
from lightning_utilities.core.rank_zero import rank_zero_only

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.loggers import Logger


class LogPosition(TypedDict, total=False):
    """Stored in checkpoints."""

    kind: str
    version: int | str  # the version, or the service's id of the run
    columns: list[str]  # CSV: the header, the file's size, a checksum of its end, and the rows still in memory
    size: int
    checksum: int
    unflushed: list[dict[str, str]]
    files: dict[str, int]  # TensorBoard: each event file's size


class Log(ABC):
    def __init__(self, logger: "Logger", trainer: "Trainer") -> None:
        self.logger, self.trainer = logger, trainer
        # Before the ranks have met, only the environment tells them apart.
        self.is_writer = trainer.is_global_zero and getattr(rank_zero_only, "rank", 0) == 0

    @abstractmethod
    def earlier_directories(self) -> list[str]:
        """Empty if the script names the version."""

    @abstractmethod
    def mark(self) -> LogPosition | None:
        """Does not start a logger that has not started."""

    @abstractmethod
    def adopt(self, mark: LogPosition, directory: str) -> None:
        """Takes the marked version in the place of a new one."""

    def rewind(self, mark: LogPosition) -> None:  # noqa: B027
        """The services cannot take back what they were sent."""


def subdirectories(root: str) -> list[str]:
    """Spelled as ``root`` is, since ``ModelCheckpoint`` compares its directories as text."""
    fs, path = url_to_fs(root)
    fs.invalidate_cache(path)
    entries = fs.ls(path, detail=True) if fs.isdir(path) else []
    names = [entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory" or fs.isdir(entry["name"])]
    return [posixpath.join(root, posixpath.basename(name)) for name in sorted(names)]
