"""Copies each existing file before a checked script changes it, so that the command can put it back."""

import filecmp
import hashlib
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...storage.watching import Change, watch
from .life import Life


@cache
def start_journal() -> None:
    """Called in each process of the script."""
    watch(Journal(Life.current()).before_change)


class Journal:
    """Has a directory for each file, which holds the file's ``path`` and its old ``content``."""

    def __init__(self, life: Life) -> None:
        self._directory = Path(life.run, f"journal-{life.number}", "entries")
        self._scratch = Path(life.run).parent
        self._seen: set[Path] = set()
        self._new: set[Path] = set()

    def before_change(self, name: str, change: Change) -> None:
        path = Path(name)
        if "://" in name or path in self._seen or path.is_relative_to(self._scratch):
            return
        try:
            is_tree = stat.S_ISDIR(path.lstat().st_mode)
        except (FileNotFoundError, NotADirectoryError):
            self._new.add(path)
        else:
            if self._new.isdisjoint(path.parents):
                for each in {path, *path.rglob("*")} - self._new if is_tree else {path}:
                    with suppress(FileNotFoundError):  # another rank has removed it, and so has copied it
                        if self._is_older_than_life(each):
                            self._copy(each)
        self._seen.add(path)

    def _is_older_than_life(self, path: Path) -> bool:
        """Another process of the script may have made the file. One from the future is from another clock."""
        began = (self._directory.parent / "began").stat().st_mtime
        return not began < path.lstat().st_mtime <= time.time()

    def _copy(self, path: Path) -> None:
        entry = self._directory / hashlib.sha256(os.fsencode(path)).hexdigest()
        if entry.exists() or not (path.is_symlink() or path.is_file() or path.is_dir()):
            return
        self._directory.mkdir(exist_ok=True)
        staged = Path(tempfile.mkdtemp(dir=self._directory.parent))
        try:
            (staged / "path").write_bytes(os.fsencode(path))
            if path.is_dir() and not path.is_symlink():
                (staged / "content").mkdir()
            else:
                shutil.copy2(path, staged / "content", follow_symlinks=False)
            staged.rename(entry)
        except OSError:
            # Another rank may have been faster, and that one copied the file before it changed it.
            if not entry.exists():
                raise

    def begin(self) -> None:
        """Called by the command, before the life starts."""
        self._directory.parent.mkdir(parents=True)
        (self._directory.parent / "began").touch()

    def restore(self) -> None:
        """Called by the command, once the life's processes are gone."""
        entries = {Path(os.fsdecode((entry / "path").read_bytes())): entry for entry in self._directory.glob("*")}
        failures = []
        for path in sorted(entries):
            try:
                _put_back(entries[path] / "content", path)
            except OSError as error:
                failures.append(f"{path} ({error})")
        if failures:
            rescued = shutil.move(self._directory, tempfile.mkdtemp(prefix="graceful-check-files-"))
            raise OSError(f"could not put back {', '.join(failures)}. The old content is under {rescued}.")


def _put_back(content: Path, path: Path) -> None:
    if path.is_symlink() or (path.is_file() and (content.is_symlink() or content.is_dir())):
        path.unlink()
    if content.is_dir() and not content.is_symlink():
        path.mkdir(parents=True, exist_ok=True)
        return
    if path.is_dir():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.exists() and filecmp.cmp(content, path, shallow=False)):
        shutil.copyfile(content, path, follow_symlinks=False)
    with suppress(PermissionError):  # only a file's owner may set its times
        shutil.copystat(content, path, follow_symlinks=False)
