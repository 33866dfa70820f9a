"""Each run's folder under ``state_dir``: its record, and the state that its ordinary checkpoints leave out."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from ..base.hydra import launch_directory
from ..base.log import debug, note_swallowed
from . import liveness
from .header import Header, Identity
from .locations import is_url
from .log_position import LogHistory

FORMAT = 1
RunState = Literal["running", "stopped", "failed", "finished"]
_ID = re.compile("[0-9a-f]{12}")


@dataclass(frozen=True)
class RunRecord:
    header: Header
    """Of the furthest checkpoint, if there is one."""
    script: str
    directories: list[str]
    """Of the run's checkpoint callbacks. Our own files go to the first."""
    log_roots: list[str | None]
    is_under_hydra: bool
    state: RunState = "running"
    reason: str | None = None
    """The name of the signal or of the exception's class that ended the last life."""
    step: int = 0
    serial: int = 0
    updated_at: float = 0
    kernel: str = ""
    furthest: str | None = None
    is_furthest_final: bool = False
    """Whether that file has the weights with which the run finished."""
    own_files: list[str] = field(default_factory=list)
    """Stop checkpoints, autosaves and requeue files."""
    named_files: list[str] = field(default_factory=list)
    """Those that a ``ckpt_path`` has named, which are never removed."""
    logs: LogHistory = field(default_factory=LogHistory)

    @property
    def id(self) -> str:
        return self.header["run"]

    @property
    def identity(self) -> Identity:
        return self.header["identity"]

    def with_paths(self, change: Callable[[str], str]) -> "RunRecord":
        return replace(
            self,
            directories=list(map(change, self.directories)),
            log_roots=[root and change(root) for root in self.log_roots],
            furthest=self.furthest and change(self.furthest),
            own_files=list(map(change, self.own_files)),
            named_files=list(map(change, self.named_files)),
        )


class RunFolder:
    def __init__(self, state_dir: Path, run: str) -> None:
        self.path, self._project = state_dir / run, str(state_dir.parent)

    # Reading

    def read_record(self) -> RunRecord:
        fields = json.loads((self.path / "record.json").read_bytes())
        if (number := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {number}, and this version reads format {FORMAT}")
        record = RunRecord(**fields).with_paths(self._absolute)
        is_whole = record.header.keys() >= Header.__required_keys__ and record.id == self.path.name
        if not is_whole or record.identity.keys() < Identity.__required_keys__ or not record.directories:
            raise ValueError("it lacks some fields")
        if record.state not in get_args(RunState) or not isinstance(record.updated_at + record.step, int | float):
            raise ValueError("it has wrong values")
        if not isinstance(record.script, str) or not isinstance(record.identity["hyperparameters"], dict):
            raise ValueError("it has wrong values")
        return record

    def is_alive(self, record: RunRecord, *, may_wait: bool) -> bool:
        return record.state == "running" and liveness.is_alive(self.path / "alive", record.kernel, may_wait=may_wait)

    def read_state(self, name: int | str) -> bytes:
        return (self.path / f"state-{name}").read_bytes()

    # Writing

    def claim(self) -> liveness.SignOfLife:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._write(".gitignore", b"*\n")  # not in `state_dir` itself, which may be a folder of the user's
        return liveness.SignOfLife(self.path / "alive")

    def write_record(self, record: RunRecord) -> None:
        self._write("record.json", json.dumps({"format": FORMAT, **asdict(record.with_paths(self._stored))}).encode())

    def write_state(self, name: int | str, content: bytes) -> None:
        self._write(f"state-{name}", content)

    def remove_states(self, but: Collection[int | str]) -> None:
        kept = {f"state-{name}" for name in but}
        for path in self.path.glob("state-*"):
            if path.name not in kept:
                path.unlink()

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            (self.path / "record.json").unlink()  # first, so that a kill leaves no record without its state
        shutil.rmtree(self.path)
        with suppress(OSError):  # other runs are in it
            self.path.parent.rmdir()

    def _write(self, name: str, content: bytes) -> None:
        """Not synced: after a power cut, a run is found by its checkpoints as if it had no folder."""
        staged = self.path / f"{name}.partial"
        try:
            with open(staged, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
            staged.replace(self.path / name)
        finally:
            staged.unlink(missing_ok=True)

    def _stored(self, location: str) -> str:
        """Relative if it is inside the folder that holds ``state_dir``, so that the two can move together."""
        if is_url(location):
            return location
        path = Path(os.path.realpath(location))
        return (path.relative_to(self._project) if path.is_relative_to(self._project) else path).as_posix()

    def _absolute(self, stored: str) -> str:
        return stored if is_url(stored) else os.path.normpath(os.path.join(self._project, stored))


class StateDirectory:
    def __init__(self, setting: str) -> None:
        self.path = Path(os.path.realpath(os.path.join(launch_directory(), setting)))

    def folder(self, run: str) -> RunFolder:
        if not _ID.fullmatch(run):  # it comes from a checkpoint, which may be anyone's
            raise ValueError(f"{run!r} is not the id of a run")
        return RunFolder(self.path, run)

    def folders(self) -> list[RunFolder]:
        return (
            [self.folder(name) for name in os.listdir(self.path) if _ID.fullmatch(name)] if self.path.is_dir() else []
        )

    def records(self, on_damage: Callable[[str], None] = debug) -> list[RunRecord]:
        """The one that was updated last comes first."""
        records = []
        for folder in self.folders():
            try:
                records.append(folder.read_record())
            except Exception as error:  # of any kind, since anything may be in the file
                note_swallowed(error, f"read the record in {folder.path}")
                on_damage(f"Skipping {folder.path}, whose record cannot be read: {error}")
        return sorted(records, key=lambda record: record.updated_at, reverse=True)
