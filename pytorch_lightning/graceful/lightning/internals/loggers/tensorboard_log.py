"""Continues a ``TensorBoardLogger``'s event files.

TensorBoard's own ``purge_step`` does not serve: validation counts its steps apart, and a step has many rows.
"""

import os
import posixpath
import re
import socket
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ....base.log import debug
from ....storage.files import write_whole
from ....storage.log_position import Authorship, LogPosition
from .files import FileLog, side_file

if TYPE_CHECKING:
    from pytorch_lightning.loggers import TensorBoardLogger

# events.out.tfevents.TIME.HOST.PROCESS.COUNT, of which tensorboardX leaves out the last two.
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<time>\d+)\.(?P<writer>.*?)(\.(?P<count>\d+))?$")


class _Origin(NamedTuple):
    """Sorts one process's event files in the order in which it opened them."""

    writer: str
    time: int
    number: int


class TensorBoardLog(FileLog):
    logger: "TensorBoardLogger"

    def position(self) -> LogPosition | None:
        if not self.has_started:
            return None
        self.logger.experiment.flush()
        files = self._event_files()
        return LogPosition(version=self.version, files=files, open_file=self._open_file(files))

    def can_rewind(self, position: LogPosition) -> bool:
        return "files" in position

    def begin(self) -> Authorship:
        self.logger.experiment.flush()
        return Authorship(open_file=self._open_file(self._event_files()))

    def end(self, authorship: Authorship) -> Authorship:
        return Authorship(own_files=sorted(self._own_files(authorship, self._event_files())))

    def rewind(self, position: LogPosition, authorship: Authorship) -> Authorship:
        if not self._holds(position):
            self._warn_of_gap(position, self.logger.log_dir)
            return self.begin()
        # It holds what each start logs, such as the hyperparameters.
        repeated = self.begin()["open_file"]
        self.logger.experiment.close()
        found, sizes = self._event_files(), position["files"]
        # Format 2 does not say which file was open.
        saving = position.get("open_file", max((name for name in sizes if "/" not in name), default=""))
        own = self._own_files(authorship, found) | self._opened_with(saving, found) | self._opened_with(repeated, found)
        for name in own:
            if name not in sizes or found[name] > sizes[name]:
                self._cut(name, sizes.get(name, 0))
        if any(found.get(name, 0) < sizes[name] for name in {saving, *authorship.get("own_files", ())} & sizes.keys()):
            self._warn_of_gap(position, self.logger.log_dir)
        self.logger.experiment._get_file_writer()  # opens the next file, so that its name is known before a kill
        return {**self.begin(), "own_files": sorted(own & sizes.keys())}

    def _cut(self, name: str, size: int) -> None:
        path = posixpath.join(self.logger.log_dir, name)
        fs, _ = url_to_fs(path)
        kept = side_file(path)
        debug(f"Moving what follows byte {size} of {path} to {kept}.")
        if not size:
            fs.mv(path, kept)
            return
        write_whole(kept, fs.cat_file(path, start=size))
        if isinstance(fs, LocalFileSystem):
            os.truncate(url_to_fs(path)[1], size)
        else:
            write_whole(path, fs.cat_file(path, end=size))

    def _holds(self, position: LogPosition) -> bool:
        return not self._event_files().keys().isdisjoint(position["files"])

    def _event_files(self) -> dict[str, int]:
        """The size of each, also in the subdirectories that ``add_scalars`` writes to."""
        fs, root = url_to_fs(self.logger.log_dir)
        fs.invalidate_cache(root)
        found = fs.find(root, maxdepth=2, detail=True)
        events = [path for path in found if _EVENT_FILE.match(posixpath.basename(path))]
        return {posixpath.relpath(path, root): int(found[path]["size"]) for path in events}

    def _open_file(self, names: Collection[str]) -> str:
        """The event file that the logger is writing, or an empty string."""
        if not self.logger.experiment.all_writers:
            return ""
        host = socket.gethostname()
        ours = [name for name in names if self._origin(name).writer in (f"{host}.{os.getpid()}", host)]
        return max((name for name in ours if "/" not in name), key=self._origin, default="")

    def _own_files(self, authorship: Authorship, names: Collection[str]) -> set[str]:
        earlier = set(authorship.get("own_files", ())).intersection(names)
        return earlier | self._opened_with(authorship.get("open_file", ""), names)

    def _opened_with(self, main: str, names: Collection[str]) -> set[str]:
        """``main``, and the files that its process opened in subdirectories before it opened another main file."""
        if main not in names:
            return set()
        origin, files = self._origin(main), {main}
        for name in sorted(names, key=self._origin):
            other = self._origin(name)
            if other.writer == origin.writer and other >= origin and name != main:
                if "/" not in name:
                    break
                files.add(name)
        return files

    def _origin(self, name: str) -> _Origin:
        match = _EVENT_FILE.search(name.removesuffix(self.logger._kwargs.get("filename_suffix", "")))
        return _Origin(match["writer"], int(match["time"]), int(match["count"] or 0)) if match else _Origin("", 0, 0)
