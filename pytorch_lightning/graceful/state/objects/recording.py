"""Decides what a snapshot holds of each attribute that training has changed.

Restoring too much is worse than restoring nothing. A flag can stand for a file that the new process has not opened,
text is often a temporary path, and a number in another library's object can be a handle. Those are left alone, and
compared at the resume.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import torch

from ...base.torch_internals.objects import is_set_before_forward, module_entries
from .. import generators
from ..changes import ALIASES, UNKNOWN, Change, Changes, Detail, Digest, Kind, Path
from ..values import CONTAINERS, Stacked, Unstorable, dumps, is_derived, is_list_of_numbers, is_trained
from . import aliases
from .baseline import Baseline, InitialValue
from .in_place import item_bound, kept_parts, mutable_parts
from .scan import Scan
from .signatures import NUMBERS, Observed, Signer, is_flag, is_single, length_of
from .walk import MAX_PARTS, MISSING, Role, Slot, attributes_of, is_inside, is_plain, is_unfinished_iterator, type_is

MAX_ATTRIBUTE_BYTES = 16_000_000
MAX_DATA_BYTES = 1_000_000
# More than fit into the bytes that one attribute may take.
_ALL_ITEMS = 1_000_000
_TOO_MANY_PARTS = Change(Kind.NOTE, reason="has too many parts to follow them all")


class Limits(NamedTuple):
    """In bytes."""

    attribute: float
    total: float
    are_metrics_exempt: bool = False
    """And other modules of libraries, which keep no caches."""


DATA_LIMITS = Limits(attribute=MAX_DATA_BYTES, total=8 * MAX_DATA_BYTES)


class Recorder:
    """Makes the changes of one scan."""

    def __init__(self, scan: Scan, baseline: Baseline, limits: Limits, signer: Signer) -> None:
        self._scan, self._baseline, self._limits, self._signer = scan, baseline, limits, signer
        self._bytes_left = limits.total
        self._stored: list[aliases.Stored] = []
        self._caches: set[Path] = set()
        self._notes: Changes = {}

    def changes(self, later: Scan | None) -> Changes:
        changes, whole, compared = dict(self._scan.states), set[Path](), Signer(0)
        for path, seen in self._scan.attributes.items():
            if path in self._scan.states or (whole and is_inside(path, whole)):  # the former is a stamp
                continue
            change = None
            if seen.slot.role is Role.ELSEWHERE:
                change = None if later is None else self._rewind(seen, later.attributes.get(path))
            elif self._baseline.has_changed(seen, compared):
                change = Change(self._scan.clocks[path]) if path in self._scan.clocks else self._change_of(seen)
            if change is not None:
                changes[path] = change
                if type(seen.value) in CONTAINERS:
                    whole.add(path)
        owners = {path[:length] for path in changes for length in range(1, len(path))}
        changes |= {(*path, "…"): _TOO_MANY_PARTS for path in self._scan.found.probed if path in owners}
        return changes | self._notes | self._aliases(changes)

    def _rewind(self, seen: Observed, later: Observed | None) -> Change | None:
        if later is None or later.value is seen.value:
            return None
        signature = self._signer.sign(later.value, Detail.FULL, later.version)
        if signature == self._signer.sign(seen.value, Detail.FULL, seen.version):
            return None
        return Change(Kind.REWIND, self._change_of(seen), signature)

    def _compared(self, kind: Kind, seen: Observed, reason: str = "") -> Change:
        return Change(kind, signature=self._signer.sign_for_later(seen), reason=reason)

    def _change_of(self, seen: Observed) -> Change | None:
        slot, value, initial = seen.slot, seen.value, self._baseline.at(seen.slot.path)
        if slot.role is Role.HELPER:
            return self._of_helper(seen, initial)
        if slot.path[-1] == "training" and type_is(slot.owner, torch.nn.Module):  # the one flag that is only a mode
            return Change(Kind.NUMBER, value)
        if is_flag(value) or (value is None and slot.role is Role.OWN):
            is_watched = slot.role is Role.OWN or (slot.role is Role.LIBRARY and not _is_private(slot))
            return self._compared(Kind.FLAG, seen) if is_watched else None
        if type(value) in NUMBERS:
            return Change(Kind.NUMBER, value)
        if type(value) not in CONTAINERS and not is_plain(value):
            return self._compared(Kind.OBJECT if slot.role is Role.OWN else Kind.LIBRARY_OBJECT, seen)
        if is_set_before_forward(slot.owner, slot.path[-1]):
            return None
        try:
            return self._store(seen, initial)
        except Unstorable as reason:
            if _is_followed_by_item(value, initial):
                return None
            # A result of the last step is hardly ever what the other attributes depend on.
            return self._compared(Kind.UNSAVED if is_derived(value) else Kind.LOST, seen, str(reason))

    def _of_helper(self, seen: Observed, initial: InitialValue) -> Change | None:
        slot, was_set = seen.slot, initial.signature is not MISSING and initial.signature is not None
        if is_inside(slot.path, self._caches) or _is_cache(slot, was_set):
            self._caches.add(slot.path)
            return None
        if was_set and is_plain(seen.value) and not is_flag(seen.value):
            return self._compared(Kind.UNSAVED, seen, "was changed by training, and is not restored")
        return self._compared(Kind.FLAG, seen)

    def _store(self, seen: Observed, initial: InitialValue) -> Change:
        slot, value = seen.slot, seen.value
        if type_is(value, defaultdict) and initial.addresses.get(()) == (id(slot.value), 0):
            value = dict(value)  # it keeps its factory, which may be a lambda
        stacked = Stacked(value) if is_list_of_numbers(value) else None
        data = self._dump(slot, stacked or value)
        parts = list(mutable_parts(slot.value, 0 if stacked else _ALL_ITEMS))
        tables = (part for _, part in parts if isinstance(part, dict | set))
        if any(type(key) is int and key > 2**24 and key in self._ids for each in tables for key in islice(each, 4)):
            raise Unstorable("has ids of objects as its keys")
        followed = 1 if len(initial.addresses) == 1 and slot.path in self._baseline.sampled else item_bound(slot) + 1
        if any(is_trained(part) for _, part in parts[followed:]):  # an optimizer would keep the old ones
            self._notes[(*slot.path, "…")] = _TOO_MANY_PARTS
        kept = kept_parts(parts, initial.addresses)
        self._stored.append(aliases.Stored(slot.path, parts, kept))
        kind = Kind.SINGLE if is_single(value) else Kind.RESULT if is_derived(value) else Kind.VALUE
        signature = UNKNOWN if stacked else self._signer.sign_for_later(seen)
        return Change(kind, data, signature, kept=kept)

    def _dump(self, slot: Slot, value: object) -> bytes:
        if self._limits.are_metrics_exempt and slot.role is Role.LIBRARY and not (slot.is_data or is_derived(value)):
            return dumps(value)
        limit = min(self._limits.attribute, MAX_DATA_BYTES) if slot.is_data else self._limits.attribute
        if self._bytes_left <= 0 and not is_single(value):
            raise Unstorable(f"is past the {self._limits.total / 1e6:.3g} MB that all attributes may take")
        try:
            data = dumps(value, limit)
        except Unstorable:
            self._bytes_left -= limit / 16  # the attempt has taken time too
            raise
        self._bytes_left -= len(data)
        return data

    @cached_property
    def _ids(self) -> set[int]:
        objects = self._scan.found.objects
        modules = (each for each in objects if type_is(each, torch.nn.Module))
        weights = (entry for module in modules for _, entry, _ in module_entries(module, is_apart=True))
        return set(map(id, chain(objects, weights)))

    def _aliases(self, changes: Changes) -> Changes:
        stored = [each for each in self._stored if changes[each.path].kind is not Kind.REWIND]
        paths, found = {each.path for each in stored}, self._scan.found
        modules = (each for each in zip(found.paths, found.objects, strict=True) if type_is(each[1], torch.nn.Module))
        others = ((slot.path, slot.value) for slot in found.attributes if slot.path not in paths)
        shared = list(aliases.find(stored, chain(modules, others)))
        return {ALIASES: Change(Kind.ALIASES, shared)} if shared else {}


def unsaved(scan: Scan, baseline: Baseline, changes: Changes, value_at: Callable[[Path], object]) -> Changes:
    """What is no change that a snapshot can hold, and what a resume has to name all the same."""
    found = dict(_unchanged_arrays(scan, baseline, changes))
    for path in (baseline.values.keys() | baseline.layers.keys()) - scan.attributes.keys() - set(scan.found.paths):
        owner = value_at(path[:-1])
        is_item = isinstance(owner, dict | list)  # those are saved with their container
        if id(owner) in baseline.object_ids and not is_item and value_at(path) is MISSING:
            found[path] = Change(Kind.FLAG)
    for path, seen in scan.attributes.items():
        if seen.slot.role in (Role.OWN, Role.LIBRARY) and is_unfinished_iterator(seen.value):
            found[path] = Change(Kind.NOTE, reason="is an iterator, whose place cannot be saved")
    return found


def _unchanged_arrays(scan: Scan, baseline: Baseline, changes: Changes) -> Iterator[tuple[Path, Change]]:
    """A new process makes these itself, and may make others: from another seed, or from later weights."""
    for path, seen in scan.attributes.items():
        initial = baseline.at(path)
        if not isinstance(initial.signature, Digest) or not any(address for _, address in initial.addresses.values()):
            continue
        is_saved = seen.slot.role in (Role.ELSEWHERE, Role.HELPER) or path in changes or is_inside(path, changes)
        if not (is_saved or is_derived(seen.value)) and is_plain(seen.value):
            yield path, Change(Kind.UNCHANGED, signature=initial.signature._replace(version=0))


def _is_private(slot: Slot) -> bool:
    return next(key for key in reversed(slot.path) if isinstance(key, str)).startswith("_")


def _is_cache(slot: Slot, was_set: bool) -> bool:
    """Of a helper. A random transform keeps what it has drawn for its last call."""
    if not issubclass(type(slot.value), dict | set):
        return _is_private(slot) and not was_set
    return _is_private(slot) or any(map(generators.is_generator, attributes_of(slot.owner).values()))


def _is_followed_by_item(value: object, initial: InitialValue) -> bool:
    """A container that holds objects is walked, so that each of its items is an attribute of its own."""
    if is_plain(value) or length_of(value) > MAX_PARTS:
        return False
    if type_is(value, dict):
        return all(type(key) in (str, int) for key in value) and initial.length >= 0
    return type(value) in (list, tuple) and length_of(value) == initial.length
