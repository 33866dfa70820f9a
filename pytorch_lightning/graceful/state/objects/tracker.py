"""The generators and plain attributes that some objects hold, and which of them training has changed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, cast

from torch.utils.data import Dataset, Sampler

from ...base.torch_internals.objects import version_of
from .. import generators
from ..values import CONTAINERS
from . import clocks, stamps
from .attribute_values import NUMBERS, InitialValue, Observed, checksum, copied, original_of, signature
from .in_place import addresses, item_bound, kept_parts, mutable_parts
from .recording import Entries
from .restoring import RESTORED, Changes, Entry, Places
from .walk import MISSING, Found, Path, Scope, Slot, child, is_inside, is_plain, is_unfinished_iterator, name_of, walk

# Besides those that are known to change.
_GLANCED_NUMBERS = 256


class View(NamedTuple):
    """The belongings at one moment. Taking one is cheap; ``ObjectTracker.changes`` does the rest, if it comes to that."""

    generators: Changes
    attributes: dict[Path, Observed]
    probed: list[Path]
    notes: Changes
    clocks: dict[Path, bool]
    """The numbers that come from a clock, each with whether that is certain."""


def global_entries() -> Changes:
    """The process's own generators, in the form of belongings."""
    return {("", name): ("global", state) for name, state in generators.global_states().items()}


class ObjectTracker:
    def __init__(self, roots: Callable[[], Mapping[str, object]], scope: Callable[[], Scope]) -> None:
        self._roots, self._scope = roots, scope
        self.places = Places(roots)
        self.baseline: dict[Path, InitialValue] = {}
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
            seen = {slot.path: Observed(slot, copied(slot.value), version_of(slot.value)) for slot in found.attributes}
            seen |= {slot.path: Observed(slot, slot.value, version_of(slot.value)) for slot in found.helpers_attributes}
            notes: Changes = dict.fromkeys(found.unseen[:1], ("note", "is past the bounds of the search"))
            stamped: Changes = {path: ("stamp", stamp) for path, stamp in stamps.find(found.generators)}
            states = self.generator_states() | stamped
        except Exception as error:
            self.found = Found()
            return View({}, {}, [], {(name,): ("note", f"could not be read ({error!r})") for name in self._roots()}, {})
        numbers = [each.slot for each in seen.values() if type(each.value) in NUMBERS]
        self._note_clocks({slot.path: cast("float", slot.value) for slot in numbers})
        restorable = (slot for slot in numbers if slot.role in ("own", "library") and slot.path not in self._clocks)
        pairs = enumerate((slot, self._original(slot.path).signature) for slot in restorable)
        self._numbers = [
            (slot, first) for count, (slot, first) in pairs if count < _GLANCED_NUMBERS or slot.value != first
        ]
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
            is_changed = type(value) in NUMBERS and value != original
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
            path: original_of(seen)
            for path, seen in view.attributes.items()
            if earlier is None or path not in after or _is_same(after[path], before.get(path))
        }
        for path in (view.attributes.keys() - self.baseline.keys()) & before.keys():
            if (slot := view.attributes[path].slot).value is before[path].slot.value:
                self.baseline[path] = InitialValue(addresses=addresses(slot))

    def _original(self, path: Path) -> InitialValue:
        return self.baseline.get(path, InitialValue())

    def changes(self, view: View, limit: float, now: View | None = None, library_limit: float = 0) -> Changes:
        """With ``now``, also what a ``state_dict`` saves, where that has changed since the view."""
        changes, whole = view.generators | view.notes, set[Path]()
        entries = Entries(self.found.objects, limit, library_limit)
        for path, seen in view.attributes.items():
            entry: Entry | None = None
            original = self._original(path)
            if is_inside(path, whole) or path in view.generators:  # the latter is a stamp
                continue
            if seen.slot.role == "elsewhere":
                if now is not None and path in now.attributes and not _is_same(seen, now.attributes[path]):
                    entry = "rewind", (signature(now.attributes[path]), entries.of(seen, original))
            elif signature(seen) != original.signature:
                entry = ("clock", view.clocks[path]) if path in view.clocks else entries.of(seen, original)
            if entry is not None:
                changes[path] = entry
                whole |= {path} if type(seen.value) in CONTAINERS else set()
        for path in view.probed:
            if any(other[: len(path)] == path and other != path for other in changes):
                changes[(*path, "…")] = ("note", "has too many parts to follow them all")
        roots = (Slot((name,), None, root, "own", False) for name, root in self._roots().items())
        return changes | entries.of_the_whole(changes, chain(roots, (seen.slot for seen in view.attributes.values())))

    def contents(self) -> dict[Path, object]:
        """Checksums of what the datasets and samplers held at first, by which to know them again."""
        slots = (slot for slot in self.found.attributes if issubclass(type(slot.owner), Dataset | Sampler))
        signatures = ((slot.path, self._original(slot.path).signature) for slot in slots if is_plain(slot.value))
        return {path: each[0] for path, each in signatures if isinstance(each, tuple)}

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
            is_unchanged = path not in changes or changes[path][0] == "unchanged"
            is_stray = is_unchanged and seen.slot.role != "elsewhere" and path[:-1] not in left_alone
            if is_stray and original.small_value is not MISSING and signature(seen) != original.signature:
                kept = kept_parts(mutable_parts(seen.slot.value, item_bound(seen.slot)), original.addresses)
                with suppress(TypeError):  # an item of a tuple
                    self.places.put(path, copied(original.small_value), kept)
        restorable = {path: entry for path, entry in changes.items() if self._may_restore(path, left_alone)}
        self.places.apply(restorable, notes)
        self._last_numbers = None  # what was restored is no clock's
        now = self.look().attributes
        self._watched = {path: entry for path, entry in changes.items() if _is_to_watch(entry, now.get(path))}
        notes += _still_unsaved(changes, now)
        return left_alone

    def _may_restore(self, path: Path, left_alone: set[Path]) -> bool:
        return path[:-1] not in left_alone or generators.is_generator(self.places.value_at(path))

    def _incomplete_owners(self, changes: Changes, now: dict[Path, Observed], notes: list[str]) -> set[Path]:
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

    def put_back(self, changes: Changes) -> None:
        """For a passing state, such as the generators before one fetch."""
        self.places.apply(changes, [])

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


def _still_unsaved(changes: Changes, now: dict[Path, Observed]) -> Iterator[str]:
    """A hook may have set it again, or it may be restored under another name."""
    for path, (kind, detail) in changes.items():
        if kind == "unsaved":
            expected, reason = cast("tuple[object, str]", detail)
            yield from [f"{name_of(path)} {reason}"] * _differs(now.get(path), expected)


def _with_rewinds(changes: Changes, now: dict[Path, Observed]) -> Iterator[tuple[Path, Entry]]:
    """An attribute is taken back only where loading has shown that its owner's ``state_dict`` has it."""
    for path, (kind, detail) in changes.items():
        if kind != "rewind":
            yield path, (kind, detail)
            continue
        at_the_save, earlier = cast("tuple[object, Entry | None]", detail)
        if earlier is not None and not _differs(now.get(path), at_the_save):
            yield path, earlier


def _is_to_watch(entry: Entry, seen: Observed | None) -> bool:
    kind, detail = entry
    if kind == "object":
        expected, is_own = cast("tuple[object, bool]", detail)
        return is_own and _differs(seen, expected)
    if kind == "unchanged":
        return seen is not None and checksum(seen) != detail
    return kind == "clock" or (kind == "flag" and _differs(seen, detail))


def _is_same(seen: Observed, other: Observed | None) -> bool:
    return other is not None and signature(seen) == signature(other)


def _differs(seen: Observed | None, expected: object) -> bool:
    return (None if seen is None else signature(seen)) != expected
