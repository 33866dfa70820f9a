"""The checkpoints in some directories, and the runs that they belong to. All is read from the files, not from dates."""

import itertools
import os
import posixpath
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from . import markers
from .header import KEY, Header, header_in
from .peek import Damaged, UnknownFormat, peek

OUR_NAME = re.compile(r"(interrupted|autosave)-epoch=\d+-step=\d+(-v\d+)?\.ckpt")
REQUEUE_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")


class CheckpointDirectory(NamedTuple):
    """A directory, and the names in it that a run like ours would give its checkpoints."""

    directory: str
    names: re.Pattern[str]
    is_named: bool
    """By the user, so that it belongs to whoever saves there. Elsewhere a run has to prove that it is the same."""
    depth: int = 1


@dataclass(frozen=True)
class File:
    path: str
    shelf: CheckpointDirectory
    step: int
    header: Header | None
    has_snapshot: bool
    neighbours: frozenset[str] = field(repr=False)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_ours(self) -> bool:
        """Written by this package alone, and not renamed by a user who wants to keep it."""
        return bool(OUR_NAME.fullmatch(self.name) or REQUEUE_NAME.fullmatch(self.name))

    @property
    def is_passed(self) -> bool:
        return markers.passed(self.name) in self.neighbours


class SavedRun:
    """The files of one run, which may have had many lives."""

    def __init__(self, files: list[File]) -> None:
        self.files = files
        self.furthest = max(files, key=_progress)
        assert self.furthest.header is not None
        self.header: Header = self.furthest.header
        self.saved_at = max(file.header["saved_at"] for file in files if file.header)

    @property
    def is_finished(self) -> bool:
        if any(markers.unfinished(self.header["run"]) in file.neighbours for file in self.files):
            return False
        if ours := [file for file in self.files if file.is_ours]:
            return any(file.is_passed for file in ours)
        # A copy may have lost the hidden marker.
        return self.header["is_at_limit"] or is_same_place(self.header["directory"], self.furthest.shelf.directory)

    @property
    def is_alive(self) -> bool:
        return any(markers.is_alive(each, self.header["run"]) for each in {file.shelf.directory for file in self.files})


def _progress(file: File) -> tuple[int, ...]:
    header = file.header
    assert header is not None
    is_sound = not (header["is_mid_step"] or header["is_late"])
    return header["batches"], header["step"], is_sound, header["serial"], file.name == header["name"]


class Catalog:
    def __init__(self, shelves: list[CheckpointDirectory], only_if_unfinished: bool = False) -> None:
        """``only_if_unfinished`` opens no file unless some name shows an unfinished run."""
        self.shelves = shelves
        self.files: list[File] = []
        self.damaged: list[tuple[str, CheckpointDirectory, str]] = []
        listings = {shelf: _names_on(shelf) for shelf in shelves}
        signs = (markers.unfinished(""), "interrupted-", "autosave-")
        if only_if_unfinished and not any(name.startswith(signs) for names in listings.values() for name in names):
            return
        paths = {
            os.path.join(shelf.directory, name): shelf
            for shelf, names in listings.items()
            for name in sorted(filter(shelf.names.fullmatch, names))
        }
        for path, shelf in paths.items():
            self._read(path, shelf, listings[shelf])

    def _read(self, path: str, shelf: CheckpointDirectory, neighbours: frozenset[str]) -> None:
        try:
            values = peek(path)
        except UnknownFormat:  # a CheckpointIO of the user's may have written it
            named = re.search(r"step=(\d+)", os.path.basename(path))
            self.files.append(File(path, shelf, int(named[1]) if named else -1, None, True, neighbours))
        except Damaged as error:
            self.damaged.append((path, shelf, str(error)))
        except FileNotFoundError:  # a link whose file is gone, or a file that a living run has just replaced
            pass
        else:
            step = values.get("global_step")
            step = step if isinstance(step, int) and ("lr_schedulers" in values or KEY in values) else -1
            self.files.append(File(path, shelf, step, header_in(values), KEY in values, neighbours))

    def runs(self) -> list[SavedRun]:
        """The one that has saved last comes first."""
        files: dict[str, list[File]] = {}
        for file in self.files:
            if file.header is not None:
                files.setdefault(file.header["run"], []).append(file)
        return sorted(map(SavedRun, files.values()), key=lambda run: run.saved_at, reverse=True)


def _names_on(shelf: CheckpointDirectory) -> frozenset[str]:
    fs, root = url_to_fs(shelf.directory)
    fs.invalidate_cache(root)
    found = fs.find(root, maxdepth=shelf.depth, withdirs=True) if fs.exists(root) else []
    return frozenset(posixpath.relpath(path, root) for path in found) | markers.all_unfinished(shelf.directory)


def free_path(directory: str, prefix: str, epoch: int, step: int) -> str:
    fs, _ = url_to_fs(directory)
    suffixes = itertools.chain([""], (f"-v{version}" for version in itertools.count(1)))
    paths = (os.path.join(directory, f"{prefix}-epoch={epoch}-step={step}{suffix}.ckpt") for suffix in suffixes)
    return next(path for path in paths if not fs.exists(path))


def is_same_place(one: str, other: str) -> bool:
    (fs, one), (_, other) = url_to_fs(one), url_to_fs(other)
    return os.path.realpath(one) == os.path.realpath(other) if isinstance(fs, LocalFileSystem) else one == other
