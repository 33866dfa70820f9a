"""The generators and plain attributes that some objects hold, and which of them training has changed.

Restoring too much is worse than restoring nothing. A flag can stand for a file that the new process has not opened,
text is often a temporary path, and a number can come from a clock. Those are left alone, and compared later.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType, MethodType
from typing import NamedTuple, cast

import torch
from torch.utils.data import Dataset, Sampler

from ..torch_internals.objects import module_entries, version_of
from . import aliases, clocks, fingerprints, generators, stamps
from .attribute_values import Seen, copied, if_small, is_flag, signature
from .changes import RESTORED, Changes, Entry, Mutation, Places
from .in_place import Addresses, Kept, addresses, kept_parts, mutable_parts
from .values import CONTAINERS, Unstorable, dumps
from .walk import (
    MAX_PARTS,
    MISSING,
    Found,
    Path,
    Scope,
    Slot,
    child,
    is_plain,
    is_unfinished_iterator,
    name_of,
    type_is,
    walk,
)

MAX_DATA_BYTES = 1_000_000

_NUMBERS = (int, float)
_CODE = (type, FunctionType, MethodType)


class Original(NamedTuple):
    signature: object
    addresses: Addresses
    small_value: object
    length: int


class View(NamedTuple):
    """The belongings at one moment. Taking one is cheap; ``Belongings.changes`` does the rest, if it comes to that."""

    generators: Changes
    attributes: dict[Path, Seen]
    probed: list[Path]
    notes: Changes
    clocks: dict[Path, bool]
    """The numbers that come from a clock, each with whether that is certain."""


def global_entries() -> Changes:
    """The process's own generators, in the form of belongings."""
    return {("", name): ("global", state) for name, state in generators.global_states().items()}


class Belongings:
    def __init__(self, roots: Callable[[], Mapping[str, object]], scope: Callable[[], Scope]) -> None:
        self._roots, self._scope = roots, scope
        self.places = Places(roots)
        self.baseline: dict[Path, Original] = {}
        self.is_complete = True
        """False for format 1, which has few attributes."""
        self.found = Found()
        self._numbers: list[tuple[Slot, object]] = []
        self._watched: Changes = {}
        self._looked_at = clocks.now()
        self._last_numbers: dict[Path, float] | None = None
        self._clocks: dict[Path, bool] = {}

    # Saving

    def look(self) -> View:
        try:
            found = self.found = walk(self._roots(), self._scope())
            seen = {slot.path: Seen(slot, copied(slot.value), version_of(slot.value)) for slot in found.attributes}
            notes: Changes = dict.fromkeys(found.unseen[:1], ("note", "is past the bounds of the search"))
            stamped: Changes = {path: ("stamp", stamp) for path, stamp in stamps.find(found.generators)}
            states = self.generator_states() | stamped
        except Exception as error:
            self.found = Found()
            return View({}, {}, [], {(name,): ("note", f"could not be read ({error!r})") for name in self._roots()}, {})
        numbers = [slot for slot in found.attributes if type(slot.value) in _NUMBERS]
        self._note_clocks({slot.path: cast("float", slot.value) for slot in numbers})
        restorable = (slot for slot in numbers if slot.role != "elsewhere" and slot.path not in self._clocks)
        self._numbers = [(slot, self._original(slot.path).signature) for slot in islice(restorable, 256)]
        return View(states, seen, found.probed, notes, dict(self._clocks))

    def _note_clocks(self, numbers: dict[Path, float]) -> None:
        earliest, self._looked_at = self._looked_at, clocks.now()
        before, self._last_numbers = numbers if self._last_numbers is None else self._last_numbers, numbers
        for path, number in numbers.items() - before.items():
            self._clocks.pop(path, None)
            if clocks.is_of_this_process(number, earliest, self._looked_at):
                self._clocks[path] = True
            elif path not in before and clocks.may_be_deadline(number, earliest):
                self._clocks[path] = False

    def glance(self) -> Changes:
        """Only the generators and the changed numbers among what was last looked at. Cheap enough for each batch."""
        changes = self.generator_states()
        for slot, original in self._numbers:
            value = child(slot.owner, slot.path[-1])
            is_changed = type(value) in _NUMBERS and value != original
            if is_changed and not clocks.is_of_this_process(cast("float", value), self._looked_at, clocks.now()):
                changes[slot.path] = ("number", value)
        return changes

    def generator_states(self) -> Changes:
        current = ((slot.path, child(slot.owner, slot.path[-1])) for slot in self.found.generators)
        return {
            path: ("generator", generators.state_of(each)) for path, each in current if generators.is_generator(each)
        }

    def take_baseline(self, earlier: tuple[View, View] | None = None) -> None:
        """What differs between the two ``earlier`` views counts as changed from the start."""
        view = self.look()
        before, after = (each.attributes for each in earlier or (view, view))
        self.baseline = {
            path: Original(signature(seen), addresses(seen.slot), if_small(seen.value), _length(seen.value))
            for path, seen in view.attributes.items()
            if earlier is None or path not in after or _is_same(after[path], before.get(path))
        }
        for path in (view.attributes.keys() - self.baseline.keys()) & before.keys():
            if (slot := view.attributes[path].slot).value is before[path].slot.value:
                self.baseline[path] = Original(MISSING, addresses(slot), MISSING, -1)

    def _original(self, path: Path) -> Original:
        return self.baseline.get(path, Original(MISSING, {}, MISSING, -1))

    def changes(self, view: View, limit: float, now: View | None = None, library_limit: float = 0) -> Changes:
        """With ``now``, also what a ``state_dict`` saves, where that has changed since the view.

        ``library_limit`` is for modules such as metrics, which keep no caches.
        """
        changes, whole = view.generators | view.notes, set[Path]()
        for path, seen in view.attributes.items():
            entry: Entry | None = None
            if is_inside(path, whole) or path in view.generators:  # the latter is a stamp
                continue
            if seen.slot.role == "elsewhere":
                if now is not None and path in now.attributes and not _is_same(seen, now.attributes[path]):
                    entry = "rewind", (signature(now.attributes[path]), self._entry(seen, limit))
            elif signature(seen) != self._original(path).signature:
                own_limit = max(limit, library_limit) if seen.slot.role == "library" else limit
                entry = ("clock", view.clocks[path]) if path in view.clocks else self._entry(seen, own_limit)
            if entry is not None:
                changes[path] = entry
                whole |= {path} if type(seen.value) in CONTAINERS else set()
        for path in view.probed:
            if any(other[: len(path)] == path and other != path for other in changes):
                changes[(*path, "…")] = ("note", "has too many parts to follow them all")
        return changes | self._aliases(view, changes)

    def _aliases(self, view: View, changes: Changes) -> Changes:
        restored: dict[Path, tuple[Slot, Kept]] = {
            path: (view.attributes[path].slot, cast("Mutation", state)[1] if kind == "mutated" else {})
            for path, (kind, state) in changes.items()
            if kind in ("value", "mutated")
        }
        roots = (Slot((name,), None, root, "own", False) for name, root in self._roots().items())
        others = (seen.slot for path, seen in view.attributes.items() if path not in restored)
        found = list(aliases.find(list(restored.values()), chain(roots, others)))
        return {("", "aliases"): ("aliases", found)} if found else {}

    def _entry(self, seen: Seen, limit: float) -> Entry | None:
        slot, value = seen.slot, seen.value
        if slot.path[-1] == "training" and type_is(slot.owner, torch.nn.Module):  # the one flag that is only a mode
            return "number", value
        if slot.role == "own" and (value is None or is_flag(value) or issubclass(type(value), _CODE)):
            return "flag", signature(seen)
        if is_flag(value):
            return None
        if type(value) in _NUMBERS:
            return "number", value
        if type(value) not in CONTAINERS and not is_plain(value):
            return "object", (signature(seen), slot.role == "own")
        # What is computed from parameters, as by weight normalization, is computed again.
        is_derived = type(slot.value) is torch.Tensor and slot.value.requires_grad
        if is_derived and slot.role != "own":
            return None
        kept = kept_parts(slot, self._original(slot.path).addresses)
        if () in kept and type_is(value, defaultdict):  # it keeps its factory, which may be a lambda
            value = dict(value)
        try:
            if self._has_ids(slot):
                raise Unstorable("has ids of objects as its keys")
            data = dumps(value, min(limit, MAX_DATA_BYTES) if slot.is_data else limit)
        except Unstorable as reason:
            is_needed = not (is_derived or _is_followed_by_item(value, self._original(slot.path)))
            return ("lost", (signature(seen), str(reason))) if is_needed else None
        return ("mutated", (data, kept)) if kept else ("value", data)

    def _has_ids(self, slot: Slot) -> bool:
        """They mean nothing in another process."""
        tables = (part for _, part in mutable_parts(slot) if isinstance(part, dict | set))
        keys = {key for table in tables for key in islice(table, 4) if type(key) is int and key > 2**24}
        objects = self.found.objects if keys else []
        modules = (each for each in objects if type_is(each, torch.nn.Module))
        weights = (entry for module in modules for _, entry, _ in module_entries(module, is_apart=True))
        return not keys.isdisjoint(map(id, chain(objects, weights)))

    def contents(self) -> dict[Path, object]:
        """Checksums of what the datasets and samplers held at first, by which to know them again."""
        slots = (slot for slot in self.found.attributes if issubclass(type(slot.owner), Dataset | Sampler))
        signatures = ((slot.path, self._original(slot.path).signature) for slot in slots if is_plain(slot.value))
        return dict([(path, each[0]) for path, each in signatures if isinstance(each, tuple)][:256])

    def iterators(self) -> dict[Path, int]:
        """Their positions cannot be saved."""
        slots = (slot for slot in self.found.attributes if slot.role != "elsewhere")
        return {slot.path: id(slot.value) for slot in slots if is_unfinished_iterator(slot.value)}

    # Restoring

    def restore(self, changes: Changes, notes: list[str]) -> set[Path]:
        """What is not among the changes goes back to the baseline. Returns the owners that had to be left alone."""
        now = self.look().attributes
        changes = dict(_with_rewinds(changes, now))
        left_alone = self._incomplete_owners(changes, now, notes)
        for path, seen in now.items() if self.is_complete else ():
            original = self._original(path)
            is_stray = path not in changes and seen.slot.role != "elsewhere" and path[:-1] not in left_alone
            if is_stray and original.small_value is not MISSING and signature(seen) != original.signature:
                with suppress(TypeError):  # an item of a tuple
                    self.places.put(path, copied(original.small_value), kept_parts(seen.slot, original.addresses))
        self.apply({path: entry for path, entry in changes.items() if self._may_restore(path, left_alone)}, notes)
        self._watched = {path: entry for path, entry in changes.items() if _is_to_watch(entry, now.get(path))}
        self._last_numbers = None  # what was restored is no clock's
        self.look()
        return left_alone

    def _may_restore(self, path: Path, left_alone: set[Path]) -> bool:
        return path[:-1] not in left_alone or generators.is_generator(self.places.value_at(path))

    def _incomplete_owners(self, changes: Changes, now: dict[Path, Seen], notes: list[str]) -> set[Path]:
        """Half of an object's state may not fit the other half, as with a count of rows and the file that has them."""
        owners = set()
        restorable = {path[:-1] for path, (kind, _) in changes.items() if kind in RESTORED}
        restorable |= {path[:-1] for path, entry in changes.items() if entry[0] == "generator" and path in now}
        for path, (kind, detail) in changes.items():
            if kind == "note":
                notes.append(f"{name_of(path).removesuffix('.…')} {detail}")
            elif kind in ("lost", "object"):
                expected, reason = cast("tuple[object, object]", detail)
                if (kind == "lost" or path[:-1] in restorable) and _differs(now.get(path), expected):
                    notes.append(f"{name_of(path)} {reason if kind == 'lost' else 'is an object that training made'}")
                    owners.add(path[:-1])
        return owners

    def apply(self, changes: Changes, notes: list[str]) -> None:
        self.places.apply(changes, notes)

    def late_notes(self) -> Iterator[str]:
        """After the first step: what was left alone, and has not come back by itself."""
        now, watched, self._watched = self.look().attributes if self._watched else {}, self._watched, {}
        for path, (kind, detail) in watched.items():
            seen = now.get(path)
            if kind == "clock":  # or a number that only happened to look like one
                is_moving = seen is not None and signature(seen) != self._original(path).signature
                if path not in self._clocks and (is_moving or not detail):
                    yield f"{name_of(path)} was taken for a time, and left as it was"
            elif kind == "unchanged":
                if _is_to_watch((kind, detail), seen):
                    yield f"{name_of(path)} is not what the script had made it before"
            elif _differs(seen, detail if kind == "flag" else cast("tuple[object, bool]", detail)[0]):
                yield f"{name_of(path)} was changed by training, and is not what it was"


def is_inside(path: Path, others: Collection[Path]) -> bool:
    return any(path[:length] in others for length in range(2, len(path)))


def _is_followed_by_item(value: object, original: Original) -> bool:
    """A container that holds objects is walked, so that each of its items is an attribute of its own."""
    if is_plain(value) or _length(value) > MAX_PARTS:
        return False
    if type_is(value, dict):
        return all(type(key) in (str, int) for key in value) and original.length >= 0
    return type(value) in (list, tuple) and _length(value) == original.length


def _length(value: object) -> int:
    return len(cast("Sized", value)) if type(value) in CONTAINERS else -1


def _with_rewinds(changes: Changes, now: dict[Path, Seen]) -> Iterator[tuple[Path, Entry]]:
    """An attribute is taken back only where loading has shown that its owner's ``state_dict`` has it."""
    for path, (kind, detail) in changes.items():
        if kind != "rewind":
            yield path, (kind, detail)
            continue
        at_the_save, earlier = cast("tuple[object, Entry | None]", detail)
        if earlier is not None and not _differs(now.get(path), at_the_save):
            yield path, earlier


def _is_to_watch(entry: Entry, seen: Seen | None) -> bool:
    kind, detail = entry
    if kind == "object":
        expected, is_own = cast("tuple[object, bool]", detail)
        return is_own and _differs(seen, expected)
    if kind == "unchanged":
        return seen is not None and fingerprints.of_attribute(seen.value) != detail
    return kind == "clock" or (kind == "flag" and _differs(seen, detail))


def _is_same(seen: Seen, other: Seen | None) -> bool:
    return other is not None and signature(seen) == signature(other)


def _differs(seen: Seen | None, expected: object) -> bool:
    return (None if seen is None else signature(seen)) != expected
