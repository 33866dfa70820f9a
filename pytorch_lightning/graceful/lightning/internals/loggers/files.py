"""Continues the logs that are files in a ``version_N`` directory, by cutting them back to where they were."""

import csv
import io
import os
import posixpath
import re
import sys
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, cast
from unittest.mock import patch

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ....storage.files import write_whole
from .log import Log, LogPosition, subdirectories

if TYPE_CHECKING:
    from lightning_fabric.loggers.csv_logs import _ExperimentWriter
    from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

_CHECKED_BYTES = 1024
_MOST_UNFLUSHED_VALUES = 2000
_EVENTS = "events.out.tfevents."
_OWN_CHOICE = "_graceful_next_version"


def noting_choice(next_version: Callable[[object], int]) -> Callable[[object], int]:
    """A script that only prints ``trainer.log_dir`` fixes the version, but has not named it."""

    def choose(logger: object) -> int:
        vars(logger)[_OWN_CHOICE] = version = next_version(logger)
        return version

    return choose


class _VersionedLog(Log):
    logger: "CSVLogger | TensorBoardLogger"

    @abstractmethod
    def _holds(self, mark: LogPosition) -> bool:
        """Whether the logger's directory has the very log that was marked."""

    def earlier_directories(self) -> list[str]:
        return list(self._versions().values()) if self._is_unversioned() else []

    def adopt(self, mark: LogPosition, directory: str) -> None:
        if not self._is_unversioned() or self.logger._experiment is not None:
            return
        inside = url_to_fs(directory)[1] + "/"
        versions = self._versions()
        around = [number for number, path in versions.items() if inside.startswith(url_to_fs(path)[1] + "/")]
        fresh, self.logger._version = self.logger._version, around[0] if around else mark["version"]
        # A checkpoint from elsewhere says nothing about who has its number here.
        if not around and not self._holds(mark):
            self.logger._version = fresh

    def _is_unversioned(self) -> bool:
        # Under SLURM, Lightning's default logger takes the job's id, and a run can go on in another job.
        is_job_id = isinstance(self.logger._version, int) and str(self.logger._version) == os.getenv("SLURM_JOB_ID")
        return is_job_id or self.logger._version in (None, vars(self.logger).get(_OWN_CHOICE))

    def _versions(self) -> dict[int, str]:
        matches = {path: re.search(r"/version_(\d+)$", path) for path in subdirectories(self.logger.root_dir)}
        return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))

    def _warn_of_gap(self, mark: LogPosition, path: str) -> None:
        if self.logger.version == mark["version"]:
            warnings.warn(f"{path} lacks some of what was logged before the checkpoint was saved.", stacklevel=1)


class CsvLog(_VersionedLog):
    logger: "CSVLogger"

    @property
    def _path(self) -> str:
        return posixpath.join(self.logger.log_dir, "metrics.csv")

    def mark(self) -> LogPosition | None:
        if (writer := self.logger._experiment) is None:
            return None
        # A flush changes the steps of rows that are logged without one, so a few rows rather go into the mark.
        if sum(map(len, writer.metrics)) > _MOST_UNFLUSHED_VALUES:
            writer.save()
        fs, path = url_to_fs(self._path)
        size = fs.size(path) if fs.exists(path) else 0
        return LogPosition(
            version=self.logger.version,
            columns=[str(key) for key in writer.metrics_keys],
            size=size,
            checksum=zlib.crc32(fs.cat_file(path, start=max(0, size - _CHECKED_BYTES)) if size else b""),
            unflushed=[{str(key): _cell(value) for key, value in row.items()} for row in writer.metrics],
        )

    def adopt(self, mark: LogPosition, directory: str) -> None:
        super().adopt(mark, directory)
        if self.logger._version is None or self.logger._experiment is not None or not self.is_writer:
            return
        # A new writer would delete the file, and know none of its columns.
        fabric = next(cls for cls in reversed(type(self.logger).__mro__) if cls.__name__ == "CSVLogger")
        with patch.object(sys.modules[fabric.__module__]._ExperimentWriter, "_check_log_dir_exists", lambda _: None):
            self.logger.experiment.metrics_keys = list(_read(self._path).fieldnames or ())

    def rewind(self, mark: LogPosition) -> None:
        content = self._as_marked(mark)
        if content is None:
            self._warn_of_gap(mark, self._path)
            return
        fs, path = url_to_fs(self._path)
        if content:
            write_whole(self._path, content)
        elif fs.exists(path):
            if self.logger.version != mark["version"]:
                return
            fs.rm_file(path)
        writer = self.logger.experiment
        writer.metrics_keys = list(mark["columns"])
        writer.metrics = cast("list[dict[str, float]]", list(mark["unflushed"]))

    def _holds(self, mark: LogPosition) -> bool:
        return bool(self._as_marked(mark)) if mark["size"] else not _read(self._path).fieldnames

    def _as_marked(self, mark: LogPosition) -> bytes | None:
        """A new column makes Lightning rewrite each row, so the marked size holds only with the marked columns."""
        marked = _with_columns(self._path, mark["columns"])[: mark["size"]]
        is_same = len(marked) == mark["size"] and zlib.crc32(marked[-_CHECKED_BYTES:]) == mark["checksum"]
        return marked if is_same else None


def _read(file: str) -> "csv.DictReader[str]":
    fs, path = url_to_fs(file)
    content = io.BytesIO(fs.cat_file(path) if fs.exists(path) else b"")
    # A kill can cut the last character in two.
    return csv.DictReader(io.TextIOWrapper(content, newline="", errors="surrogateescape"))


def _with_columns(file: str, columns: list[str]) -> bytes:
    content = io.BytesIO()
    text = io.TextIOWrapper(content, newline="", errors="surrogateescape")
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(_read(file))
    text.flush()
    return content.getvalue()


def add_columns(in_place: Callable[..., object], writer: "_ExperimentWriter", fieldnames: list[str]) -> None:
    """Lightning empties the file first, so a kill at that moment would lose the whole log."""
    try:
        write_whole(writer.metrics_file_path, _with_columns(writer.metrics_file_path, fieldnames))
    except Exception:
        in_place(writer, fieldnames)


def _cell(value: object) -> str:
    return "" if value is None else str(value)


class TensorBoardLog(_VersionedLog):
    """TensorBoard's own ``purge_step`` does not serve: validation counts its steps apart, and a step has many rows."""

    logger: "TensorBoardLogger"

    def mark(self) -> LogPosition | None:
        if self.logger._experiment is None:
            return None
        self.logger._experiment.flush()
        return LogPosition(version=self.logger.version, files=self._event_files())

    def rewind(self, mark: LogPosition) -> None:
        if not self._holds(mark):
            self._warn_of_gap(mark, self.logger.log_dir)
            return
        self.logger.experiment.close()  # it opens a new file when it next writes
        fs, root = url_to_fs(self.logger.log_dir)
        found = self._event_files()
        for name, size in found.items():
            path, marked = f"{root}/{name}", mark["files"].get(name)
            if marked is None:
                # Kept under a name that TensorBoard passes over, in case another program wrote it.
                fs.mv(path, f"{root}/{name.replace(_EVENTS, '.superseded.')}")
            elif size > marked and isinstance(fs, LocalFileSystem):
                os.truncate(path, marked)
            elif size > marked:
                write_whole(posixpath.join(self.logger.log_dir, name), fs.cat_file(path, end=marked))
        if any(found.get(name, 0) < size for name, size in mark["files"].items()):
            self._warn_of_gap(mark, self.logger.log_dir)

    def _holds(self, mark: LogPosition) -> bool:
        return not self._event_files().keys().isdisjoint(mark["files"])

    def _event_files(self) -> dict[str, int]:
        """``add_scalars`` writes into subdirectories. Those of other processes, such as an evaluator, are left out."""
        fs, root = url_to_fs(self.logger.log_dir)
        fs.invalidate_cache(root)
        found = fs.find(root, maxdepth=2, detail=True)
        sizes = {posixpath.relpath(path, root): int(info["size"]) for path, info in found.items() if _EVENTS in path}
        writers = {_writer_of(name) for name in sizes if "/" not in name}
        return {name: size for name, size in sizes.items() if _writer_of(name) in writers}


def _writer_of(name: str) -> tuple[str, ...]:
    """The host and the process in ``events.out.tfevents.TIME.HOST.PROCESS.COUNT``."""
    return tuple(name.rpartition(_EVENTS)[2].split(".")[1:-1])
