"""What an ordinary checkpoint leaves out because its user may publish it. The run's folder has it."""

import io
from dataclasses import dataclass
from typing import cast

import torch

from ...base.log import swallowing
from ...state.stored import Packed
from ...storage.header import FORMAT, Header
from ...storage.log_position import LogPosition
from ...storage.records import StateDirectory


def to_bytes(value: object) -> bytes:
    file = io.BytesIO()
    # Experiment trackers and tests wrap `torch.save` to see checkpoints, and this is none.
    torch.serialization.save(value, file)
    return file.getvalue()


def from_bytes(content: bytes) -> object:
    return torch.serialization.load(io.BytesIO(content), map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class PrivateState:
    saved_at: float
    """That of its checkpoint, which shows that the two belong together."""
    ranks: list[Packed]
    log_positions: list[LogPosition]

    @property
    def entry(self) -> dict[str, object]:
        return {"format": FORMAT, "ranks": self.ranks}

    def to_bytes(self) -> bytes:
        return to_bytes({**self.entry, "saved_at": self.saved_at, "logs": self.log_positions})

    @classmethod
    def from_bytes(cls, content: bytes | None, header: Header) -> "PrivateState | None":
        with swallowing("read the state in the run's folder"):
            fields = cast("dict[str, object]", from_bytes(content)) if content else {}
            if fields.get("format") == FORMAT and fields["saved_at"] == header["saved_at"]:
                ranks, logs = cast("list[Packed]", fields["ranks"]), cast("list[LogPosition]", fields["logs"])
                return cls(header["saved_at"], ranks, logs)
        return None


def read_private_state(state: StateDirectory, header: Header) -> bytes | None:
    with swallowing("find the checkpoint's state in the run's folder"):
        return state.folder(header["run"]).read_state(header["serial"])
    return None
