"""Decides what a snapshot holds of one attribute that training has changed.

Restoring too much is worse than restoring nothing. A flag can stand for a file that the new process has not opened,
text is often a temporary path, and a number in another library's object can be a handle. Those are left alone, and
compared at the resume.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, islice

import torch

from ...base.torch_internals.objects import is_set_before_forward, module_entries
from .. import generators
from ..values import CONTAINERS, Unstorable, dumps, is_derived, is_trained
from . import aliases
from .attribute_values import MAX_DATA_BYTES, NUMBERS, InitialValue, Observed, is_flag, length_of, signature
from .in_place import item_bound, kept_parts, mutable_parts
from .restoring import Changes, Entry
from .walk import MAX_PARTS, MISSING, Path, Slot, attributes_of, is_inside, is_plain, type_is

# More than fit into the bytes that one attribute may take.
_ALL_ITEMS = 1_000_000


class Entries:
    """For one snapshot. ``library_limit`` is for modules such as metrics, which keep no caches."""

    def __init__(self, objects: list[object], limit: float, library_limit: float) -> None:
        self._objects, self._limit, self._library_limit = objects, limit, max(limit, library_limit)
        self._stored: list[aliases.Stored] = []
        self._caches: set[Path] = set()
        self._notes: Changes = {}

    def of(self, seen: Observed, original: InitialValue) -> Entry | None:
        slot, value = seen.slot, seen.value
        if slot.role == "helper":
            return self._of_helper(seen, original)
        if slot.path[-1] == "training" and type_is(slot.owner, torch.nn.Module):  # the one flag that is only a mode
            return "number", value
        if is_flag(value) or (value is None and slot.role == "own"):
            is_watched = slot.role == "own" or (slot.role == "library" and not _is_private(slot))
            return ("flag", signature(seen)) if is_watched else None
        if type(value) in NUMBERS:
            return "number", value
        if type(value) not in CONTAINERS and not is_plain(value):
            return "object", (signature(seen), slot.role == "own")
        if is_set_before_forward(slot.owner, slot.path[-1]):
            return None
        try:
            return self._store(seen, original)
        except Unstorable as reason:
            # A result of the last step is hardly ever what the other attributes depend on.
            entry: Entry = "unsaved" if is_derived(slot.value) else "lost", (signature(seen), str(reason))
            return None if _is_followed_by_item(value, original) else entry

    def _of_helper(self, seen: Observed, original: InitialValue) -> Entry | None:
        slot, was_set = seen.slot, original.signature is not MISSING and original.signature is not None
        if is_inside(slot.path, self._caches) or _is_cache(slot, was_set):
            self._caches.add(slot.path)
            return None
        if was_set and is_plain(seen.value) and not is_flag(seen.value):
            return "unsaved", (signature(seen), "was changed by training, and is not restored")
        return "flag", signature(seen)

    def _store(self, seen: Observed, original: InitialValue) -> Entry:
        slot, value = seen.slot, seen.value
        if type_is(value, defaultdict) and original.addresses.get(()) == (id(slot.value), 0):
            value = dict(value)  # it keeps its factory, which may be a lambda
        limit = self._library_limit if slot.role == "library" and not is_derived(slot.value) else self._limit
        data = dumps(value, min(limit, MAX_DATA_BYTES) if slot.is_data else limit)
        parts = list(mutable_parts(slot.value, _ALL_ITEMS))
        tables = (part for _, part in parts if isinstance(part, dict | set))
        if any(type(key) is int and key > 2**24 and key in self._ids for each in tables for key in islice(each, 4)):
            raise Unstorable("has ids of objects as its keys")
        if any(is_trained(part) for _, part in parts[item_bound(slot) + 1 :]):  # an optimizer would keep the old ones
            self._notes[(*slot.path, "…")] = ("note", "has too many parts to follow them all")
        kept = kept_parts(parts, original.addresses)
        self._stored.append(aliases.Stored(slot.path, parts, kept))
        return ("mutated", (data, kept)) if kept else ("value", data)

    @cached_property
    def _ids(self) -> set[int]:
        modules = (each for each in self._objects if type_is(each, torch.nn.Module))
        weights = (entry for module in modules for _, entry, _ in module_entries(module, is_apart=True))
        return set(map(id, chain(self._objects, weights)))

    def of_the_whole(self, changes: Changes, slots: Iterable[Slot]) -> Changes:
        """What follows from all that was stored, among all ``slots``."""
        stored = [each for each in self._stored if changes[each.path][0] != "rewind"]
        paths = {each.path for each in stored}
        found = list(aliases.find(stored, (slot for slot in slots if slot.path not in paths)))
        return self._notes | ({("", "aliases"): ("aliases", found)} if found else {})


def _is_private(slot: Slot) -> bool:
    return next(key for key in reversed(slot.path) if isinstance(key, str)).startswith("_")


def _is_cache(slot: Slot, was_set: bool) -> bool:
    """Of a helper. A random transform keeps what it has drawn for its last call."""
    if not issubclass(type(slot.value), dict | set):
        return _is_private(slot) and not was_set
    return _is_private(slot) or any(map(generators.is_generator, attributes_of(slot.owner).values()))


def _is_followed_by_item(value: object, original: InitialValue) -> bool:
    """A container that holds objects is walked, so that each of its items is an attribute of its own."""
    if is_plain(value) or length_of(value) > MAX_PARTS:
        return False
    if type_is(value, dict):
        return all(type(key) in (str, int) for key in value) and original.length >= 0
    return type(value) in (list, tuple) and length_of(value) == original.length
