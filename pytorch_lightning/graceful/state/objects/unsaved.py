"""Notices state that a snapshot cannot hold, so that the resume can name it."""

from collections.abc import Iterator

from ..values import is_derived
from .restoring import Changes, Entry
from .tracker import ObjectTracker
from .walk import MISSING, Path, is_inside


class Unsaved:
    """Goes by the last look of its ``belongings``."""

    def __init__(self, belongings: ObjectTracker) -> None:
        self._belongings = belongings
        self._first_objects: set[int] = set()

    def take_baseline(self) -> None:
        self._first_objects = set(map(id, self._belongings.found.objects))

    def entries(self, changes: Changes) -> Changes:
        entries: Changes = dict(self._unchanged(changes))
        entries |= dict.fromkeys(self._deleted(), ("flag", None))
        entries |= dict.fromkeys(self._belongings.iterators(), ("note", "is an iterator, whose place cannot be saved"))
        return entries

    def _unchanged(self, changes: Changes) -> Iterator[tuple[Path, Entry]]:
        """A new process makes these arrays itself, and may make others: from another seed, or from later weights."""
        for slot in self._belongings.found.attributes:
            original = self._belongings.baseline.get(slot.path)
            if original is None or not any(address for _, address in original.addresses.values()):
                continue
            is_saved = slot.role == "elsewhere" or slot.path in changes or is_inside(slot.path, changes)
            if isinstance(original.signature, tuple) and not (is_derived(slot.value) or is_saved):
                yield slot.path, ("unchanged", original.signature[0])

    def _deleted(self) -> Iterator[Path]:
        """The items of a container are saved with it."""
        belongings = self._belongings
        slots = (*belongings.found.attributes, *belongings.found.helpers_attributes)
        for path in belongings.baseline.keys() - {slot.path for slot in slots}:
            owner = belongings.places.value_at(path[:-1])
            if id(owner) in self._first_objects and not isinstance(owner, dict | list):
                yield from [path] * (belongings.places.value_at(path) is MISSING)
