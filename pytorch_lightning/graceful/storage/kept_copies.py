"""Keeps a copy of each older file that a hook replaces after a stop or an error.

The copy of ``model.pt`` is ``model.pt.kept`` while the hook runs. It then becomes ``model.pt.kept-<checksum>``, with
the checksum of what the hook wrote. A later failure can so tell whether ``model.pt`` is an earlier failure's work,
which must not take the good copy's place, or a later export, which should. Ranks may do all this at the same time.
"""

import os
import posixpath
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsspec.core import url_to_fs

from ..base.log import debug, swallowing
from . import staging
from .files import is_present, remove_checkpoint
from .watching import Change

_COPY = re.compile(r"(?P<original>.*)\.kept(-[0-9a-f]{8})?", re.DOTALL)
_PIECE_BYTES = 2**20
# A file that was written this soon after an unfinished copy is the work of the hook that was killed.
_SAME_HOOK_SECONDS = 60


@dataclass(frozen=True)
class KeptCopy:
    original: str
    copy: str


class KeptCopies:
    """For one call of a hook. Files that were written after ``since``, a ``time.time()``, are the run's own."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._seen: set[str] = set()
        self._guarded: list[str] = []
        self._copied: set[str] = set()
        self._links: dict[tuple[int, int], str] = {}
        self._had_copies: dict[str, set[str]] = {}

    def before_change(self, path: str, change: Change) -> None:
        """Raises an ``OSError`` if a copy is needed and cannot be made."""
        if change is not Change.REPLACE:
            self._unshare(path)
        if change is Change.APPEND or path in self._seen or staging.STAGED_NAME.search(path):
            return
        try:
            if not os.path.islink(path) and self._keep(path, change):
                self._guarded.append(path)
        except OSError as error:
            reason = f"Not replaced, since no copy of it could be kept ({error.strerror or error})"
            raise OSError(error.errno, reason, path) from error
        self._seen.add(path)

    def settle(self, *, has_succeeded: bool) -> list[KeptCopy]:
        """Drops the copies that turned out needless, and gives the others their lasting names."""
        kept = []
        for path in self._guarded:
            with swallowing(f"settle the copy of {path}"):
                for copy in _copies_of(path)[:1]:
                    fs, _ = url_to_fs(path)
                    is_there = is_present(fs, path)
                    is_deleted_on_purpose = has_succeeded and not is_there and path in self._copied
                    checksum = _checksum(path) if is_there else "0" * 8
                    if is_deleted_on_purpose or (is_there and _is_identical(path, checksum, copy)):
                        remove_checkpoint(copy)
                    else:
                        kept.append(KeptCopy(path, _rename(copy, f"{path}.kept-{checksum}")))
        return kept

    def _keep(self, path: str, change: Change) -> bool:
        """Returns whether the path has a copy now."""
        fs, _ = url_to_fs(path)
        if not is_present(fs, path):
            # A hook may write thousands of new files, so their directory is listed once.
            directory = os.path.dirname(path)
            if directory not in self._had_copies:
                self._had_copies[directory] = {match["original"] for match in _copies_in(directory)}
            return os.path.basename(path) in self._had_copies[directory]
        if fs.info(path)["type"] not in ("file", "directory") or _COPY.fullmatch(path):
            return False
        written, copies, pending = _times(path), _copies_of(path), f"{path}.kept"
        if pending in copies:
            if not _is_remote(path) and _SAME_HOOK_SECONDS + os.stat(pending).st_ctime < min(written) < self._since:
                # Nothing tells which of the two is the good one.
                copies.remove(pending)
                _rename(pending, f"{path}.kept-earlier")
            else:
                return True
        if copies and f"{path}.kept-{_checksum(path)}" in copies:
            _rename(copies[0], pending)
            return True
        if min(written) >= self._since:
            return False
        if self._copy(path, pending, change, written):
            self._copied.add(path)
            for copy in copies:
                remove_checkpoint(copy)
        return True

    def _copy(self, path: str, pending: str, change: Change, written: list[float]) -> bool:
        """Returns False if another rank was faster. It has then made its own copy before it changed the file."""
        debug(f"Keeping {path} as {pending}.")
        if _is_remote(path):
            url_to_fs(path)[0].copy(path, pending)
            return True
        staged = Path(path).with_name(staging.staged_name())
        # Not in the staged name itself, which a save by another rank would clear away for lack of a lock.
        staged.mkdir()
        with staging.claimed(staged):
            copy, duplicate = staged / "copy", _link_or_copy if change is Change.REPLACE else shutil.copy2
            try:
                if os.path.isdir(path):
                    shutil.copytree(path, copy, symlinks=True, copy_function=duplicate)
                else:
                    duplicate(path, str(copy))
                if _times(path) != written or os.path.lexists(pending):
                    return False
                shutil.move(copy, pending)
            except OSError:
                if _copies_of(path) and (os.path.lexists(pending) or not os.path.exists(path)):
                    return False
                raise
        for file in _files(pending):
            if (found := os.lstat(file)).st_nlink > 1:
                self._links[found.st_dev, found.st_ino] = file
        return True

    def _unshare(self, path: str) -> None:
        """Gives a copy that is only a hard link its own content, before the file is written to under any name."""
        if self._links and os.path.isfile(path):
            found = os.stat(path)
            if link := self._links.pop((found.st_dev, found.st_ino), None):
                staged = os.path.join(os.path.dirname(link), staging.staged_name())
                os.replace(shutil.copy2(link, staged), link)


def _is_remote(path: str) -> bool:
    return "://" in path


def _link_or_copy(source: str, copy: str) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


def _copies_in(directory: str) -> list[re.Match[str]]:
    fs, name = url_to_fs(directory)
    fs.invalidate_cache(name)
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        names = map(posixpath.basename, fs.ls(name, detail=False)) if _is_remote(directory) else os.listdir(directory)
        return [match for match in map(_COPY.fullmatch, sorted(names)) if match]
    return []


def _copies_of(path: str) -> list[str]:
    """An unfinished one comes first."""
    name = os.path.basename(path)
    copies = _copies_in(os.path.dirname(path))
    return [path + match[0].removeprefix(name) for match in copies if match["original"] == name]


def _rename(old: str, new: str) -> str:
    if old != new:
        with suppress(FileNotFoundError):  # another rank was faster
            if _is_remote(old):
                url_to_fs(old)[0].mv(old, new)
            else:
                shutil.move(old, new)
    return new


def _files(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return sorted(str(file) for file in Path(path).rglob("*") if file.is_file())


def _times(path: str) -> list[float]:
    """When each file at or under ``path`` was written. A store that does not say has only old files."""
    if _is_remote(path):
        with suppress(NotImplementedError):
            return [url_to_fs(path)[0].modified(path).timestamp()]
        return [0.0]
    return [os.stat(file).st_mtime for file in _files(path)] or [float("inf")]


def _checksum(path: str) -> str:
    if _is_remote(path):
        # Only checkpoints are watched there. They end with a checksum of each of their parts.
        fs, _ = url_to_fs(path)
        return f"{zlib.crc32(fs.cat_file(path, start=max(0, fs.size(path) - _PIECE_BYTES))):08x}"
    total = 0
    for name in _files(path):
        total = zlib.crc32(os.fsencode(name.removeprefix(path)), total)
        with open(name, "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                total = zlib.crc32(piece, total)
    return f"{total:08x}"


def _is_identical(path: str, checksum: str, copy: str) -> bool:
    fs, _ = url_to_fs(path)
    return (fs.isdir(path) or fs.size(path) == fs.size(copy)) and checksum == _checksum(copy)
