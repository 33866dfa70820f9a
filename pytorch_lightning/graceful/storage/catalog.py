"""The checkpoints that have been opened so far, and the runs that they belong to. Nothing goes by a file's date."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..base.log import debug, note_swallowed, swallowing
from . import markers
from .header import KEY, Header, Identity, header_in
from .locations import OUR_NAME, canonical, is_own_file, is_requeue_file, is_same_place, names_in
from .peek import Damaged, UnknownFormat, peek
from .records import RunRecord


@dataclass(frozen=True)
class CheckpointDirectory:
    path: str
    pattern: re.Pattern[str]
    """Of the names that a run like ours would give its checkpoints."""
    is_named: bool
    """By the user, so that it belongs to whoever saves there. Elsewhere a run has to prove that it is the same."""
    depth: int = 1

    @cached_property
    def place(self) -> str:
        return canonical(self.path)

    @cached_property
    def listing(self) -> frozenset[str] | OSError:
        try:
            return names_in(self.path, self.depth)
        except OSError as error:
            note_swallowed(error, f"list {self.path}")
            return error

    @property
    def names(self) -> frozenset[str]:
        return frozenset() if isinstance(self.listing, OSError) else self.listing

    @cached_property
    def marked_runs(self) -> set[str]:
        with swallowing(f"look for markers beside {self.path}", OSError):
            return markers.unfinished_runs(self.path) if self.names else set()
        return set()

    @property
    def checkpoints(self) -> list[str]:
        return [os.path.join(self.path, name) for name in sorted(filter(self.pattern.fullmatch, self.names))]

    @property
    def shows_unfinished_run(self) -> bool:
        return any(map(OUR_NAME.fullmatch, self.names)) or bool(self.marked_runs)


@dataclass(frozen=True, eq=False)
class File:
    path: str
    directory: CheckpointDirectory
    step: int
    """-1 if a ``fit`` cannot go on from it."""
    header: Header | None
    has_state: bool

    @property
    def is_passed(self) -> bool:
        return markers.passed_name(os.path.basename(self.path)) in self.directory.names


class BadFile(NamedTuple):
    path: str
    directory: CheckpointDirectory
    reason: str


def progress(header: Header) -> tuple[int, ...]:
    """Orders a run's checkpoints from the worst to go on from to the best."""
    is_sound = not header["is_mid_step"]
    return header["is_finite"], header["step"], is_sound, header["batches"], not header["is_late"], header["serial"]


class SavedRun:
    """One run, which may have had many lives. It has files, a record, or both."""

    def __init__(self, headers: dict[File, Header], record: RunRecord | None) -> None:
        self.headers, self.record = headers, record
        self.furthest = max(headers, key=self._rank, default=None)
        if self.furthest is not None:
            self.header = headers[self.furthest]
        else:
            assert record is not None
            self.header = record.header

    def _rank(self, file: File) -> tuple[int, ...]:
        header = self.headers[file]
        return *progress(header), os.path.basename(file.path) == header["name"]  # a file before a link to it

    @property
    def id(self) -> str:
        return self.header["run"]

    @property
    def identity(self) -> Identity:
        return self.header["identity"]

    @property
    def saved_at(self) -> float:
        return max(
            [*(each["saved_at"] for each in self.headers.values()), self.record.updated_at if self.record else 0]
        )

    @property
    def own_files(self) -> list[str]:
        return [file.path for file in self.headers if is_own_file(file.path)]

    @property
    def has_requeued(self) -> bool:
        return any(map(is_requeue_file, self.own_files + (self.record.own_files if self.record else [])))

    @property
    def is_finished(self) -> bool | None:
        """None where there are only ordinary checkpoints from before its limit, which a finished run leaves too."""
        if self.record is not None:
            return self.record.state == "finished"
        if any(self.id in file.directory.marked_runs for file in self.headers):
            return False
        if self.own_files:
            return any(file.is_passed for file in self.headers)
        old_place = self.header["format_2_directory"]
        has_lost_marker = old_place and any(is_same_place(old_place, file.directory.path) for file in self.headers)
        return True if self.header["is_at_limit"] or has_lost_marker else None


class Catalog:
    def __init__(self, records: list[RunRecord]) -> None:
        self.records = {record.id: record for record in records}
        self.files: list[File] = []
        self.damaged: list[BadFile] = []
        self.unreadable: list[BadFile] = []
        self._opened: set[str] = set()

    def open_all(self, directory: CheckpointDirectory) -> None:
        if isinstance(directory.listing, OSError):
            self.unreadable.append(BadFile(directory.path, directory, str(directory.listing)))
        for path in directory.checkpoints:
            self.open(path, directory)

    def open(self, path: str, directory: CheckpointDirectory) -> File | None:
        """Reads its header, unless that has been done. None unless the file is new here, and whole."""
        if (place := os.path.join(directory.place, os.path.relpath(path, directory.path))) in self._opened:
            return None
        self._opened.add(place)
        try:
            self.files.append(_read(path, directory))
            return self.files[-1]
        except Damaged as error:
            self.damaged.append(BadFile(path, directory, str(error)))
        except FileNotFoundError:
            debug(f"{path} is a link whose file is gone, or a living run has just replaced it.")
        except OSError as error:
            note_swallowed(error, f"read {path}")
            self.unreadable.append(BadFile(path, directory, str(error)))
        return None

    def runs(self) -> list[SavedRun]:
        """The one that has saved last comes first."""
        headers: dict[str, dict[File, Header]] = {run: {} for run in self.records}
        for file in self.files:
            if file.header is not None:
                headers.setdefault(file.header["run"], {})[file] = file.header
        runs = (SavedRun(found, self.records.get(run)) for run, found in headers.items())
        return sorted(runs, key=lambda run: run.saved_at, reverse=True)


def _read(path: str, directory: CheckpointDirectory) -> File:
    try:
        values = peek(path)
    except UnknownFormat:  # a CheckpointIO of the user's may have written it
        named = re.search(r"step=(\d+)", os.path.basename(path))
        return File(path, directory, int(named[1]) if named else -1, None, has_state=True)
    step = values.get("global_step")
    if not isinstance(step, int) or not ("lr_schedulers" in values or KEY in values):
        step = -1
    return File(path, directory, step, header_in(values), has_state=KEY in values)
