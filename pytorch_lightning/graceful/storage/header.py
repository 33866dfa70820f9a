"""What a checkpoint says of itself."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypedDict, cast

if TYPE_CHECKING:
    from .identity import Identity
    from .log_position import LogPosition
    from .slurm import Job

KEY = "lightning_graceful"
FORMAT = 3

Occasion = Literal["stop", "requeue", "autosave", "ordinary", "hook"]
"""We write the first three. ``ModelCheckpoint`` writes ordinary files, and a hook the others."""


class Header(TypedDict):
    """Says whose file it is and how far it has got, in values that can be read without loading any tensor."""

    run: str
    identity: "Identity"
    job: "Job | None"
    names: list[str]
    """How the run's checkpoint callbacks name their files."""
    directory: str
    name: str
    occasion: Occasion
    saved_at: float
    serial: int
    epoch: int
    step: int
    batches: int
    world_size: int
    seeds: list[str | None]
    is_at_limit: bool
    is_cut_short: bool
    """A limit has ended the epoch early."""
    is_late: bool
    """It was saved after a time limit had ended the run."""
    is_mid_step: bool
    marks_ordinary_files: bool
    logs: "list[LogPosition]"


def header_in(checkpoint: Mapping[str, object]) -> Header | None:
    entry = checkpoint.get(KEY)
    header = entry.get("header") if isinstance(entry, dict) and entry.get("format") in (2, FORMAT) else None
    return cast("Header", header) if isinstance(header, dict) and header.keys() >= Header.__required_keys__ else None
