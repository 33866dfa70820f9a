"""Knows a dataset again by how the script had started it."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import cast

from torch.utils.data import Dataset, Sampler

from ..changes import VALUE_KINDS, Change, Changes, Detail, Form, Kind, Leaf, Path, leads_through_item
from ..comparison import ScriptComparison
from ..objects import clocks
from ..objects.baseline import Baseline
from ..objects.outlines import is_same
from ..objects.restoring import Restorer
from ..objects.scan import Scan
from ..objects.signatures import NUMBERS, digest_of, matches
from ..objects.tracker import ObjectTracker
from ..objects.walk import Role, Slot, begins_plain


def describing_paths(scan: Scan) -> list[Path]:
    """The attributes that say which data this is."""
    return [slot.path for slot in scan.found.attributes if _describes(slot)]


def _describes(slot: Slot) -> bool:
    value = slot.value
    if slot.role is Role.HELPER or value is None or not issubclass(type(slot.owner), (Dataset, Sampler)):
        return False
    if type(value) not in (bool, int, float, str):
        return begins_plain(value) or issubclass(type(value), PurePath)
    if type(value) in NUMBERS and clocks.looks_like_time(cast("float", value)):
        return False
    if slot.role is Role.OWN:
        return True
    # The check of the order covers a library's sampler, and a dataset with a state of its own moves its numbers.
    is_setting = type(value) is str or (slot.role is Role.LIBRARY and issubclass(type(slot.owner), Dataset))
    return is_setting and not str(slot.path[-1]).startswith("_")


def contents_of(baseline: Baseline, describing: Iterable[Path], changes: Iterable[Changes]) -> dict[Path, Leaf]:
    """How those attributes started, and all that training has changed."""
    changed = {path for each in changes for path, change in each.items() if change.kind in VALUE_KINDS}
    leaves = ((path, _start_of(baseline, path)) for path in (*describing, *changed))
    return {path: leaf for path, leaf in leaves if leaf is not None}


def _start_of(baseline: Baseline, path: Path) -> Leaf | None:
    leaf = baseline.outlines_at(path)[0].get(())
    if leaf is not None and type(leaf.signature) in NUMBERS and leads_through_item(path):  # it may be a label
        return leaf._replace(signature=digest_of(leaf.signature, Detail.DATA))
    return leaf


@dataclass
class Differences:
    other: list[Path] = field(default_factory=list)
    moved: list[Path] = field(default_factory=list)
    """These differ only in their folders."""
    offsets: list[Path] = field(default_factory=list)
    """The numbers that the script has advanced by what the run has used."""


def compare(
    tracker: ObjectTracker,
    restorer: Restorer,
    contents: dict[Path, Leaf],
    changes: Changes,
    script: ScriptComparison,
    amounts_used: Collection[int],
) -> Differences:
    found = Differences()
    for stored, before in contents.items():
        path, change = restorer.resolved(stored), changes.get(stored)
        now = _start_of(tracker.baseline, path)
        if (
            now is not None
            and type(now.signature) in NUMBERS
            and leads_through_item(stored) != leads_through_item(path)
        ):
            now = now._replace(signature=digest_of(now.signature, Detail.DATA))
        if now is None or is_same(before, now):
            continue
        if type(before.signature) is int and type(now.signature) is int:  # noqa: SIM102
            if now.signature - before.signature in amounts_used or now.signature in amounts_used:
                found.offsets.append(path)
                continue
        if change is not None and (
            _is_saved_value(tracker.value_at(path), change) or _is_by_chance(before, now, script)
        ):
            continue
        if is_same(before, now, counts_folders=False) or _is_folder(tracker.value_at(path)):
            found.moved.append(path)
        else:
            found.other.append(path)
    return found


def _is_folder(value: object) -> bool:
    return (type(value) is str or issubclass(type(value), PurePath)) and os.path.isdir(str(value))


def _is_saved_value(value: object, change: Change) -> bool:
    if change.kind is Kind.NUMBER:
        return type(value) is type(change.state) and value == change.state
    return change.signature is not None and matches(value, change.signature)


def _is_by_chance(before: Leaf, now: Leaf, script: ScriptComparison) -> bool:
    """As for an order that the dataset draws as it is made, and again in each epoch."""
    is_like_table = before.shape is None or (before.form is now.form is Form.TABLE and before.shape == now.shape)
    return is_like_table and script.is_continuation and not script.has_same_seeds
