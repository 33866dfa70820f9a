"""What the logs that are files in a version's directory have in common: finding that directory again."""

import os
import posixpath
import re
import warnings
from abc import abstractmethod
from collections.abc import Callable
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs

from ....base.log import debug
from ....storage.files import is_present
from ....storage.log_position import Authorship, LogPosition
from .log import Log, subdirectories

if TYPE_CHECKING:
    from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

_OWN_CHOICE = "_graceful_next_version"
_IS_RELOCATED = "_graceful_is_relocated"
_NUMBERED = re.compile(r"version_(\d+)")


def noting_choice(next_version: Callable[[object], int]) -> Callable[[object], int]:
    """Notes a version that the logger chose itself. A script that prints ``trainer.log_dir`` has not named one."""

    def choose(logger: object) -> int:
        vars(logger)[_OWN_CHOICE] = version = next_version(logger)
        return version

    return choose


class FileLog(Log):
    logger: "CSVLogger | TensorBoardLogger"

    @abstractmethod
    def can_rewind(self, position: LogPosition) -> bool:
        """Whether the position is whole. A public one says too little."""

    @abstractmethod
    def begin(self) -> Authorship:
        """Notes that what is logged from now on is the run's own."""

    @abstractmethod
    def end(self, authorship: Authorship) -> Authorship:
        """Notes that what is logged from now on is not the run's."""

    @abstractmethod
    def rewind(self, position: LogPosition, authorship: Authorship) -> Authorship:
        """Moves what the run logged after ``position`` into hidden files, and then does what ``begin`` does."""

    @abstractmethod
    def _holds(self, position: LogPosition) -> bool:
        """Whether the logger's directory has the very log that the position was taken in."""

    @property
    def version(self) -> int | str:
        """The logger's version as a plain value that leads to the same directory."""
        version: object = self.logger.version
        if isinstance(version, Integral):
            return int(version)
        return str.__str__(version) if isinstance(version, str) else f"version_{version}"

    @property
    def has_started(self) -> bool:
        return self.logger._experiment is not None

    def earlier_directories(self) -> list[str]:
        if not self._is_unversioned():
            return []
        matches = {path: _NUMBERED.fullmatch(posixpath.basename(path)) for path in subdirectories(self.logger.root_dir)}
        return [path for _, path in sorted((int(match[1]), path) for path, match in matches.items() if match)]

    def relocate(self, root: str) -> None:
        """Moves the logger to ``root``, and lets ``adopt`` overrule a version that the script has named."""
        logger = self.logger
        vars(logger)[_IS_RELOCATED] = True
        if url_to_fs(root) == url_to_fs(logger.save_dir):
            return
        self._close()
        if vars(logger).pop(_OWN_CHOICE, None) == logger._version:
            logger._version = None
        logger._root_dir, logger._fs = root, url_to_fs(root)[0]
        if "_save_dir" in vars(logger):
            vars(logger)["_save_dir"] = root

    def adopt(self, position: LogPosition, directory: str) -> None:
        logger = self.logger
        is_relocated = vars(logger).pop(_IS_RELOCATED, False)
        if not is_relocated and (self.has_started or not self._is_unversioned()):
            return
        version = self._version_around(directory)
        if not is_relocated and isinstance(version, str):
            version = None
        if version is None and is_relocated:  # the run's record vouches for it
            version = position.get("version")
        elif version is None and self.can_rewind(position) and self._is_held_by(position["version"], position):
            version = position["version"]
        debug(f"The {type(logger).__name__} continues in version {version!r}.")
        if version is not None and (logger._version is None or version != self.version):
            self._close()
            logger._version = version

    def _version_around(self, directory: str) -> int | str | None:
        """The version whose directory is ``directory``, or has it as its ``checkpoints/``."""
        root, inside = url_to_fs(self.logger.root_dir)[1].rstrip("/") + "/", url_to_fs(directory)[1]
        if not inside.startswith(root):
            return None
        name, _, rest = inside.removeprefix(root).partition("/")
        if match := _NUMBERED.fullmatch(name):
            return int(match[1]) if name == f"version_{int(match[1])}" else name
        return name if rest == "checkpoints" else None

    def _is_held_by(self, version: int | str, position: LogPosition) -> bool:
        """A checkpoint from elsewhere says nothing about who has its version here, so the log has to show it."""
        own, self.logger._version = self.logger._version, version
        try:
            return self._holds(position)
        finally:
            self.logger._version = own

    def _close(self) -> None:
        if self.has_started:
            self.logger.finalize("success")
            self.logger._experiment = None

    def _is_unversioned(self) -> bool:
        # Under SLURM, Lightning's default logger takes the job's id, and a run can go on in another job.
        is_job_id = isinstance(self.logger._version, int) and str(self.logger._version) == os.getenv("SLURM_JOB_ID")
        return is_job_id or self.logger._version in (None, vars(self.logger).get(_OWN_CHOICE))

    def _warn_of_gap(self, position: LogPosition, path: str) -> None:
        if self.version == position["version"]:
            warnings.warn(f"{path} lacks some of what was logged before the checkpoint was saved.", stacklevel=1)


def side_file(path: str) -> str:
    """A free, hidden name beside ``path``, which neither TensorBoard nor a search for ``*.csv`` finds."""
    directory, name = posixpath.split(path)
    fs, _ = url_to_fs(path)
    stem = posixpath.join(directory, f".{name.replace('events.out.tfevents', 'events')}.superseded")
    return next(candidate for number in count(1) if not is_present(fs, candidate := f"{stem}-{number}"))
