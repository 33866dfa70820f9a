"""Notices state that a snapshot cannot hold, so that the resume can name it."""

from collections.abc import Iterator
from itertools import islice

import torch

from . import fingerprints
from .belongings import Belongings, is_inside
from .changes import Changes, Entry
from .walk import MISSING, Path, type_is

_MOST_ARRAYS = 64
_MOST_UNCHANGED = 256


class Unsaved:
    """Goes by the last look of its ``belongings``."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings
        self._first_objects: set[int] = set()
        self._first_arrays: dict[Path, int] = {}

    def take_baseline(self) -> None:
        self._first_objects = set(map(id, self._belongings.found.objects))
        self._first_arrays = self._helpers_arrays()

    def entries(self, changes: Changes) -> Changes:
        arrays = (path for path, now in self._helpers_arrays().items() if now != self._first_arrays.get(path))
        entries: Changes = dict(islice(self._unchanged(changes), _MOST_UNCHANGED))
        entries |= dict.fromkeys(self._deleted(), ("flag", None))
        entries |= dict.fromkeys(self._belongings.iterators(), ("note", "is an iterator, whose place cannot be saved"))
        for path in arrays:
            entries[(*path[:-1], "…")] = ("note", "is a library's object that training has changed")
        return entries

    def _helpers_arrays(self) -> dict[Path, int]:
        """Of those that have been there from the start, such as a scaler or a simulator. Others are passing results."""
        slots = [slot for slot in self._belongings.found.helpers_arrays if id(slot.owner) in self._first_objects]
        return {slot.path: fingerprints.of_attribute(slot.value) for slot in slots[:_MOST_ARRAYS]}

    def _unchanged(self, changes: Changes) -> Iterator[tuple[Path, Entry]]:
        """A new process makes these arrays itself, and may make others: from another seed, or from later weights."""
        for slot in self._belongings.found.attributes:
            original = self._belongings.baseline.get(slot.path)
            if original is None or not any(address for _, address in original.addresses.values()):
                continue
            is_derived = type_is(slot.value, torch.Tensor) and not slot.value.is_leaf
            is_saved = slot.role == "elsewhere" or slot.path in changes or is_inside(slot.path, changes)
            if isinstance(original.signature, tuple) and not (is_derived or is_saved):
                yield slot.path, ("unchanged", original.signature[0])

    def _deleted(self) -> Iterator[Path]:
        """The items of a container are saved with it."""
        belongings = self._belongings
        for path in belongings.baseline.keys() - {slot.path for slot in belongings.found.attributes}:
            owner = belongings.places.value_at(path[:-1])
            if id(owner) in self._first_objects and not isinstance(owner, dict | list):
                yield from [path] * (belongings.places.value_at(path) is MISSING)
