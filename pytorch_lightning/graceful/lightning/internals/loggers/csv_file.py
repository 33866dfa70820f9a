"""Reads and cuts a ``metrics.csv``, which may be long, and may end in the middle of a row."""

import csv
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ....storage.files import is_present, write_whole

Row = dict[str, str]

_CHECKED_BYTES = 1024
_PIECE_BYTES = 2**20


class CsvFile:
    """A missing file reads as an empty one."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fs, self._name = url_to_fs(path)
        self._fs.invalidate_cache(self._name)

    def size(self) -> int:
        return int(self._fs.size(self._name)) if is_present(self._fs, self._name) else 0

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        return bytes(self._fs.cat_file(self._name, start=start, end=end)) if start < self.size() else b""

    def checksum(self, size: int) -> int:
        """Of the bytes just before ``size``."""
        return checksum(self.read(max(0, size - _CHECKED_BYTES), size)) if size else checksum(b"")

    def columns(self) -> list[str]:
        return next(self._records(), [])

    def rows(self, limit: int | None = None) -> Iterator[Row]:
        records = self._records()
        columns = next(records, [])
        return (dict(zip(columns, record, strict=False)) for record in islice(records, limit))

    def _records(self) -> Iterator[list[str]]:
        if self.size():
            with self._fs.open(self._name, "r", newline="", errors="surrogateescape") as file:
                yield from csv.reader(file)

    def count_rows(self) -> int:
        """Counts the whole rows without parsing them."""
        if not self.size():
            return 0
        with self._fs.open(self._name, "rb") as file:
            return max(0, count_records(iter(partial(file.read, _PIECE_BYTES), b"")) - 1)

    def cut(self, size: int) -> None:
        if size == self.size():
            return
        if size and isinstance(self._fs, LocalFileSystem):
            os.truncate(self._name, size)
        else:
            self.replace(self.read(0, size) if size else b"")

    def replace(self, content: bytes) -> None:
        if content:
            write_whole(self.path, content)
        elif is_present(self._fs, self._name):
            self._fs.rm_file(self._name)  # Lightning writes a header only into a new file

    def end_last_row(self) -> None:
        """Keeps the next row from being joined to one that a kill has cut short."""
        if (size := self.size()) and self.read(size - 1) != b"\n":
            self.replace(self.read() + b"\r\n")


def checksum(content: bytes) -> int:
    return zlib.crc32(content[-_CHECKED_BYTES:])


def count_records(pieces: Iterable[bytes]) -> int:
    """Counts the line ends that are not between quotes."""
    records, is_quoted = 0, False
    for piece in pieces:
        parts = piece.split(b'"')
        records += sum(part.count(b"\n") for part in parts[1 if is_quoted else 0 :: 2])
        if len(parts) % 2 == 0:
            is_quoted = not is_quoted
    return records


def parse(columns: Sequence[str], content: bytes) -> list[Row]:
    """Parses rows without a header. A kill can have cut the last character in two."""
    text = io.TextIOWrapper(io.BytesIO(content), newline="", errors="surrogateescape")
    return [dict(zip(columns, record, strict=False)) for record in csv.reader(text)]


def render(columns: Sequence[str], rows: Iterable[Row]) -> bytes:
    """The bytes that Lightning would write for these rows. Values in other columns are left out."""
    if not columns:
        return b""
    content = io.BytesIO()
    text = io.TextIOWrapper(content, newline="", errors="surrogateescape")
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    text.flush()
    return content.getvalue()
