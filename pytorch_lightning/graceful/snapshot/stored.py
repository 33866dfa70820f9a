"""The format of our entry in a checkpoint. A change here needs a new number, and a way to read the old one."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypedDict, cast

import numpy as np
import torch

from . import format1
from .part import Place
from .snapshot import Snapshot
from .values import dumps, loads

if TYPE_CHECKING:
    from ..checkpoints.identity import Identity
    from ..checkpoints.slurm import Job
    from ..lightning_internals.loggers.log import Mark

KEY = "lightning_graceful"
FORMAT = 2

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
    logs: "list[Mark]"


class Bulk(dict[str, torch.Tensor]):
    """The state of a part that is too large to be copied into the others' bytes."""


class Packed(TypedDict):
    state: torch.Tensor
    bulk: dict[str, dict[str, torch.Tensor]]


class Entry(TypedDict):
    format: int
    header: Header
    ranks: list[Packed]


class UnusableState(Exception):
    """Says why the state in a checkpoint cannot be used."""


def pack(snapshot: Snapshot) -> Packed:
    bulk = {name: dict(state) for name, state in snapshot.parts.items() if isinstance(state, Bulk)}
    rest = {name: state for name, state in snapshot.parts.items() if name not in bulk}
    data = zlib.compress(dumps((snapshot.place, rest, snapshot.notes, snapshot.saver)), 1)
    # As a tensor, since older torch cannot load `bytes` with `weights_only=True`.
    return Packed(state=torch.from_numpy(np.frombuffer(data, np.uint8).copy()), bulk=bulk)


def header_in(checkpoint: Mapping[str, object]) -> Header | None:
    entry = checkpoint.get(KEY)
    header = entry.get("header") if isinstance(entry, dict) and entry.get("format") == FORMAT else None
    return cast("Header", header) if isinstance(header, dict) and header.keys() >= Header.__required_keys__ else None


def unpack(checkpoint: Mapping[str, object], rank: int) -> tuple[Snapshot, int]:
    """The snapshot of this rank, or of another if it has none; and how many there are."""
    entry = checkpoint[KEY]
    if not isinstance(entry, dict) or "format" not in entry:
        raise UnusableState(f"its '{KEY}' entry is damaged (it has no format version)")
    if entry["format"] not in (1, FORMAT):
        raise UnusableState(
            f"its '{KEY}' entry has format {entry['format']!r}, and this lightning-graceful reads up to format"
            f" {FORMAT}; upgrade the package"
        )
    try:
        if entry["format"] == 1:
            return format1.read(entry, rank)
        ranks = cast("Entry", entry)["ranks"]
        return _unpacked(ranks[rank % len(ranks)]), len(ranks)
    except Exception as error:
        raise UnusableState(f"its '{KEY}' entry is damaged (it does not match its checksum)") from error


def _unpacked(packed: Packed) -> Snapshot:
    fields = loads(zlib.decompress(packed["state"].cpu().numpy().tobytes()))
    place, parts, notes, saver = cast("tuple[Place, dict[str, object], list[str], str | None]", fields)
    return Snapshot(place, parts | {name: Bulk(state) for name, state in packed["bulk"].items()}, notes, saver)
