"""What it takes to continue one logger's log."""

import os
import posixpath
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning_utilities.core.rank_zero import rank_zero_only

from ....storage.log_position import LogPosition

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.loggers import Logger


class Log(ABC):
    """A subclass's name is stored in checkpoints, as the kind of a position."""

    def __init__(self, logger: "Logger", trainer: "Trainer") -> None:
        self.logger, self.trainer = logger, trainer
        self.kind = type(self).__name__
        # Before the ranks have met, only the environment tells them apart.
        self.is_writer = trainer.is_global_zero and getattr(rank_zero_only, "rank", 0) == 0

    @abstractmethod
    def earlier_directories(self) -> list[str]:
        """The directories of the logger's other versions. Empty if the script names the version."""

    @abstractmethod
    def position(self) -> LogPosition | None:
        """How far the log has come, or None if the logger has not started."""

    @abstractmethod
    def adopt(self, position: LogPosition, directory: str) -> None:
        """Makes the logger use the position's version in the place of a new one."""


def subdirectories(root: str) -> list[str]:
    """Lists them spelled as ``root`` is, since ``ModelCheckpoint`` compares its directories as text."""
    fs, path = url_to_fs(root)
    fs.invalidate_cache(path)
    if not fs.isdir(path):
        return []
    if isinstance(fs, LocalFileSystem):
        with os.scandir(path) as entries:
            names = [entry.name for entry in entries if entry.is_dir()]
    else:
        found = [entry["name"] for entry in fs.ls(path, detail=True) if entry["type"] == "directory"]
        names = [posixpath.basename(name.rstrip("/")) for name in found]
    return [posixpath.join(root, name) for name in sorted(names)]
