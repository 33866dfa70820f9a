"""The format of our entry in a checkpoint. A change here needs a new number, and a way to read the old one."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, cast

import numpy as np
import torch

from ..base.log import note_swallowed
from ..storage.header import FORMAT, KEY
from . import format1, format2
from .component import Place
from .snapshot import Snapshot
from .values import dumps, loads


class Bulk(dict[str, torch.Tensor]):
    """The state of a part that is too large to be copied into the others' bytes."""


class Packed(TypedDict):
    state: torch.Tensor
    bulk: dict[str, dict[str, torch.Tensor]]


class RankState(TypedDict):
    whole: Packed
    public: Packed | None
    """What of it may go into an ordinary checkpoint. None for a checkpoint of our own."""


class UnusableState(Exception):
    """Says why the state in a checkpoint cannot be used."""


def pack(snapshot: Snapshot) -> Packed:
    bulk = {name: dict(state) for name, state in snapshot.parts.items() if isinstance(state, Bulk)}
    rest = {name: state for name, state in snapshot.parts.items() if name not in bulk}
    data = zlib.compress(dumps((snapshot.place, rest, snapshot.notes, snapshot.saver)), 1)
    # As a tensor, since older torch cannot load `bytes` with `weights_only=True`.
    return Packed(state=torch.from_numpy(np.frombuffer(data, np.uint8).copy()), bulk=bulk)


def unpack(checkpoint: Mapping[str, object], rank: int) -> tuple[Snapshot, int]:
    """The snapshot of this rank, or of another if it has none; and how many there are."""
    entry = checkpoint[KEY]
    if not isinstance(entry, dict) or "format" not in entry:
        raise UnusableState(f"its '{KEY}' entry is damaged (it has no format version)")
    if entry["format"] not in range(1, FORMAT + 1):
        raise UnusableState(
            f"its '{KEY}' entry has format {entry['format']!r}, and this lightning-graceful reads up to format"
            f" {FORMAT}; upgrade the package"
        )
    try:
        if entry["format"] == 1:
            return format1.read(entry, rank)
        ranks = cast("list[Packed]", entry["ranks"])
        snapshot = _unpacked(ranks[rank % len(ranks)])
        if entry["format"] == 2:
            snapshot = replace(snapshot, parts=format2.upgrade(snapshot.parts))
        return snapshot, len(ranks)
    except Exception as error:
        note_swallowed(error, "read the state in a checkpoint")
        raise UnusableState(f"its '{KEY}' entry is damaged (it does not match its checksum)") from error


def _unpacked(packed: Packed) -> Snapshot:
    fields = loads(zlib.decompress(packed["state"].cpu().numpy().tobytes()))
    place, parts, notes, saver = cast("tuple[Place, dict[str, object], list[str], str | None]", fields)
    return Snapshot(place, parts | {name: Bulk(state) for name, state in packed["bulk"].items()}, notes, saver)
