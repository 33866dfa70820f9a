"""Notices state that a snapshot cannot hold, so that the resume can name it."""

from collections.abc import Iterator

from . import fingerprints
from .belongings import Belongings, Changes
from .walk import MISSING, Path

_MOST_ARRAYS = 64


class Unsaved:
    """Goes by the last look of its ``belongings``."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings
        self._first_objects: set[int] = set()
        self._first_arrays: dict[Path, int] = {}

    def take_baseline(self) -> None:
        self._first_objects = set(map(id, self._belongings.found.objects))
        self._first_arrays = self._helpers_arrays()

    def entries(self) -> Changes:
        arrays = (path for path, now in self._helpers_arrays().items() if now != self._first_arrays.get(path))
        entries: Changes = dict.fromkeys(self._deleted(), ("flag", None))
        entries |= dict.fromkeys(self._belongings.iterators(), ("note", "is an iterator, whose place cannot be saved"))
        for path in arrays:
            entries[(*path[:-1], "…")] = ("note", "is a library's object that training has changed")
        return entries

    def _helpers_arrays(self) -> dict[Path, int]:
        """Of those that have been there from the start, such as a scaler or a simulator. Others are passing results."""
        slots = [slot for slot in self._belongings.found.helpers_arrays if id(slot.owner) in self._first_objects]
        return {slot.path: fingerprints.of_attribute(slot.value) for slot in slots[:_MOST_ARRAYS]}

    def _deleted(self) -> Iterator[Path]:
        """The items of a container are saved with it."""
        belongings = self._belongings
        for path in belongings.baseline.keys() - {slot.path for slot in belongings.found.attributes}:
            owner = belongings.value_at(path[:-1])
            if id(owner) in self._first_objects and not isinstance(owner, dict | list):
                yield from [path] * (belongings.value_at(path) is MISSING)
