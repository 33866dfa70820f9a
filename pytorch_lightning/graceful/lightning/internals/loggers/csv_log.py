"""Continues a ``CSVLogger``'s file."""

import posixpath
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ....base.log import debug, note_swallowed
from ....storage.files import write_whole
from ....storage.log_position import Authorship, LogPosition
from .csv_file import CsvFile, Row, checksum, count_records, parse, render
from .files import FileLog, side_file

if TYPE_CHECKING:
    from lightning_fabric.loggers.csv_logs import _ExperimentWriter
    from pytorch_lightning.loggers import CSVLogger

_MOST_UNFLUSHED_VALUES = 2000


class CsvLog(FileLog):
    logger: "CSVLogger"

    def _file(self) -> CsvFile:
        return CsvFile(posixpath.join(self.logger.log_dir, "metrics.csv"))

    def position(self) -> LogPosition | None:
        if (writer := self.logger._experiment) is None:
            return None
        # A flush changes the steps of rows that are logged without one, so a few rows rather go into the position.
        if sum(map(len, writer.metrics)) > _MOST_UNFLUSHED_VALUES:
            writer.save()
        file = self._file()
        size = file.size()
        return LogPosition(
            version=self.version,
            columns=[_text(key) for key in writer.metrics_keys],
            size=size,
            checksum=file.checksum(size),
            unflushed=[{_text(key): _text(value) for key, value in row.items()} for row in writer.metrics],
        )

    def can_rewind(self, position: LogPosition) -> bool:
        return "size" in position

    def adopt(self, position: LogPosition, directory: str) -> None:
        super().adopt(position, directory)
        if self.logger._version is None or self.has_started or not self.is_writer:
            return
        # A new writer would delete the file, and know none of its columns.
        fabric = next(cls for cls in reversed(type(self.logger).__mro__) if cls.__name__ == "CSVLogger")
        writer_class = sys.modules[fabric.__module__]._ExperimentWriter
        delete_old_file, writer_class._check_log_dir_exists = writer_class._check_log_dir_exists, lambda _: None
        try:
            self.logger.experiment.metrics_keys = self._file().columns()
        finally:
            writer_class._check_log_dir_exists = delete_old_file

    def begin(self) -> Authorship:
        self._file().end_last_row()
        return Authorship()

    def end(self, authorship: Authorship) -> Authorship:
        if "end_row" in authorship:  # this call failed before it had taken the log over
            return authorship
        return {**authorship, "end_row": self._file().count_rows() + len(self.logger.experiment.metrics)}

    def rewind(self, position: LogPosition, authorship: Authorship) -> Authorship:
        file = self._file()
        later = _rows_after(file, position)
        if later is None or not (position["size"] or position["unflushed"] or self.version == position["version"]):
            self._warn_of_gap(position, file.path)
            return self.begin()
        columns, unflushed = position["columns"], position["unflushed"]
        is_torn = bool(later) and file.read(file.size() - 1) != b"\n"
        total = file.count_rows() + is_torn
        start = total - len(later)
        ranges = authorship.get("foreign_rows", [])
        all_ranges = [*ranges, [authorship.get("end_row", total), total]]
        own: list[Row] = []
        foreign: list[Row] = []
        # The rows that were in memory come first, if they reached the file at all.
        for number, row in enumerate(later[len(unflushed) :], start + len(unflushed)):
            (foreign if any(first <= number < end for first, end in all_ranges) else own).append(row)
        if own:
            write_whole(kept := side_file(file.path), render(file.columns(), own))
            debug(f"Moved {len(own)} rows from {file.path} to {kept}.")
        ranges = [[first, min(end, start)] for first, end in ranges if first < start]
        if foreign:
            added = [*unflushed, *map(_filled, foreign)]
            ranges.append([start + len(unflushed), start + len(added)])
            columns, unflushed = sorted(set(columns).union(*added)), []
            file.replace(render(columns, [*file.rows(start), *added]))
        elif file.columns() == columns or not position["size"]:
            file.cut(position["size"])
        else:
            file.replace(render(columns, file.rows(start)))
        writer = self.logger.experiment
        writer.metrics_keys, writer.metrics = list(columns), cast("list[dict[str, float]]", list(unflushed))
        return Authorship(foreign_rows=ranges)

    def _holds(self, position: LogPosition) -> bool:
        later = _rows_after(self._file(), position)
        return later is not None and bool(position["size"] or position["unflushed"] or not later)


def _rows_after(file: CsvFile, position: LogPosition) -> list[Row] | None:
    """The rows that follow the position, or None if the file is not the one that it was taken in."""
    columns, size = position["columns"], position["size"]
    if not size:
        pairs = zip(file.rows(file.count_rows()), position["unflushed"], strict=False)
        return list(file.rows()) if all(_filled(row) == _filled(other) for row, other in pairs) else None
    if file.columns() == columns:
        is_same = file.size() >= size and file.checksum(size) == position["checksum"]
        return parse(columns, file.read(size)) if is_same else None
    # A new column makes Lightning rewrite each row, so the size holds only with the columns of that time.
    before = render(columns, file.rows())[:size]
    if len(before) < size or checksum(before) != position["checksum"]:
        return None
    start = count_records([before]) - 1
    return [row for number, row in enumerate(file.rows()) if number >= start]


def add_columns(in_place: Callable[..., object], writer: "_ExperimentWriter", fieldnames: list[str]) -> None:
    """Replaces the file whole. Lightning empties it first, so a kill at that moment would lose the log."""
    try:
        file = CsvFile(writer.metrics_file_path)
        file.replace(render(fieldnames, file.rows()))
    except Exception as error:
        note_swallowed(error, "replace the CSV log whole")
        in_place(writer, fieldnames)


def _filled(row: Row) -> Row:
    return {key: value for key, value in row.items() if value}


def _text(value: object) -> str:
    """What the csv module writes for ``value``, as a plain ``str``."""
    if value is None:
        return ""
    return str.__str__(value) if isinstance(value, str) else str(value)
