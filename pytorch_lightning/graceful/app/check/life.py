"""One process of the checked script: what it is told to do, and the files through which it answers."""

import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "LIGHTNING_GRACEFUL_CHECK"


class BatchRecord(NamedTuple):
    """What one training batch was and did on one rank. The last three are checksums."""

    epoch: int
    batch_index: int
    global_step: int
    batch: int
    loss: int
    weights: dict[str, int]

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.batch_index

    def __str__(self) -> str:
        return f"step {self.global_step} (epoch {self.epoch}, batch {self.batch_index})"


class Ending(NamedTuple):
    """How a ``fit`` ended that did not fail."""

    was_stopped: bool
    checkpoint: str | None
    script_saves: bool


class Life(NamedTuple):
    """``run`` is the directory that a life shares with those that it continues."""

    run: str
    number: int = 0
    resume_from: str | None = None
    stop_after: tuple[int, int] | None = None

    @classmethod
    def current(cls) -> "Life":
        run, number, resume_from, stop_after = json.loads(os.environ[VARIABLE])
        return cls(run, number, resume_from, stop_after and tuple(stop_after))

    @property
    def directory(self) -> Path:
        return Path(self.run, f"life-{self.number}")

    @property
    def checkpoints(self) -> Path:
        return Path(self.run, "checkpoints")

    @property
    def root(self) -> Path:
        """Stands for the script's own directories. It is the same in each life, as they would be."""
        return Path(self.run, "root")

    @property
    def state_dir(self) -> Path:
        return Path(self.run, "state")

    @property
    def output(self) -> Path:
        return self.directory / "output"

    def record(self, rank: int, step: BatchRecord) -> None:
        with open(self.directory / f"steps-{rank}", "a") as file:
            print(json.dumps(step), file=file)

    def steps(self, rank: int) -> list[BatchRecord]:
        path = self.directory / f"steps-{rank}"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [BatchRecord(*json.loads(line)) for line in whole_lines]

    def ranks(self) -> range:
        return range(len(list(self.directory.glob("steps-*"))))

    def end(self, ending: Ending) -> None:
        (self.directory / "ending").write_text(json.dumps(ending))

    def ending(self) -> Ending | None:
        path = self.directory / "ending"
        return Ending(*json.loads(path.read_text())) if path.exists() else None
