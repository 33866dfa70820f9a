"""Keeps a scan while a validation runs, without keeping alive anything that the user drops."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ...base.torch_internals.objects import version_of
from ..changes import Change, Kind, Path
from ..values import CONTAINERS, SCALARS, is_dense
from . import fingerprints
from .scan import Scan
from .signatures import MAX_COPIED_BYTES, Observed, as_plain, copied, length_of
from .walk import MAX_PARTS, MISSING, Role, Slot

_BUDGET_BYTES = 8_000_000
# Besides its numbers. This bounds the time that the copies take, too.
_BYTES_FOR_A_TENSOR, _BYTES_FOR_AN_ITEM = 4_000, 200


class _TooLarge(Exception):
    """The value cannot be copied within the budget, or holds objects."""


class _Copier:
    def __init__(self) -> None:
        self._bytes_left = _BUDGET_BYTES

    def _take(self, size: int) -> None:
        if size > self._bytes_left:
            raise _TooLarge
        self._bytes_left -= size

    def copy(self, value: object, depth: int = 4) -> object:
        if type(value) in SCALARS or issubclass(type(value), np.generic):
            return value
        if (is_dense(value) or type(value) is np.ndarray) and value.nbytes <= MAX_COPIED_BYTES:
            self._take(value.nbytes + _BYTES_FOR_A_TENSOR)
            return copied(value)
        if type(value) not in CONTAINERS or not depth:
            raise _TooLarge
        assert isinstance(value, dict | list | tuple | deque | set | frozenset)
        items = value.values() if isinstance(value, dict) else value
        if len(value) * 32 <= self._bytes_left and SCALARS.issuperset(map(type, items)):
            self._take(len(value) * 32)
            return copy(value)
        if len(value) > MAX_PARTS or isinstance(value, set | frozenset):
            raise _TooLarge
        self._take(len(value) * _BYTES_FOR_AN_ITEM)
        if isinstance(value, tuple):
            return tuple(self.copy(item, depth - 1) for item in value)
        result = copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = self.copy(item, depth - 1)
        return result


class _Reference:
    """Knows a value again that was not copied, as long as it stays in its place. A list may grow."""

    def __init__(self, value: object) -> None:
        self._id, self._version, self._length = id(value), version_of(value), length_of(value)
        self._sample = _sample_of(value)
        self._weak: Callable[[], object] | None = None
        with suppress(TypeError):
            self._weak = weakref.ref(value)

    def find_in(self, value: object) -> object:
        """What it was, or ``MISSING``."""
        is_same = id(value) == self._id and (self._weak is None or self._weak() is value)
        if not is_same or version_of(value) != self._version:
            return MISSING
        if type(value) is list and len(value) > self._length:
            value = value[: self._length]
        return as_plain(value) if _sample_of(value) == self._sample else MISSING


def _sample_of(value: object) -> tuple[int, ...]:
    if type(value) is np.ndarray:
        return (fingerprints.of_batch(value),)
    if type(value) not in CONTAINERS or not isinstance(value, dict | list | tuple | deque | set | frozenset):
        return ()
    if isinstance(value, list | tuple):
        items = [*value[:: len(value) // MAX_PARTS + 1], *value[-1:]]
    else:
        items = list(islice(value.values() if isinstance(value, dict) else value, MAX_PARTS))
    versions = (version_of(item) for item in items if type(item) is torch.Tensor)
    return len(value), hash(tuple(map(id, items))), sum(versions)


class _Attribute(NamedTuple):
    value: object
    """A copy, or a ``_Reference``."""
    version: int
    role: Role
    is_data: bool


class KeptScan:
    def __init__(self, scan: Scan) -> None:
        self._states, self._clocks = scan.states, scan.clocks
        self._attributes: dict[Path, _Attribute] = {}
        copier = _Copier()
        # The budget goes first to what is restored from our state alone.
        for seen in sorted(scan.attributes.values(), key=lambda each: each.slot.role is Role.ELSEWHERE):
            slot = seen.slot
            if slot.role is Role.HELPER and type(seen.value) not in SCALARS:
                continue  # it is only compared, for which its later value serves
            try:
                value = copier.copy(seen.value)
            except _TooLarge:
                value = _Reference(slot.value)
            self._attributes[slot.path] = _Attribute(value, seen.version, slot.role, slot.is_data)

    def is_whole(self, value_at: Callable[[Path], object]) -> bool:
        """Whether all that was not copied is still as it was."""
        return all(
            kept.value.find_in(value_at(path)) is not MISSING
            for path, kept in self._attributes.items()
            if type(kept.value) is _Reference
        )

    def thawed(self, now: Scan) -> Scan:
        """The scan as it was, with the objects that are there now."""
        attributes, states = {}, dict(self._states)
        for path, kept in self._attributes.items():
            value, live = kept.value, now.attributes.get(path)
            if type(value) is _Reference:
                value = value.find_in(MISSING if live is None else live.slot.value)
            if value is MISSING:
                states[path] = Change(Kind.NOTE, reason="was changed by a validation that had not ended")
            else:
                slot = Slot(path, None, value, kept.role, kept.is_data) if live is None else live.slot
                attributes[path] = Observed(slot, value, kept.version)
        for path, seen in now.attributes.items():
            if seen.slot.role is Role.HELPER and type(seen.value) not in SCALARS:
                attributes.setdefault(path, seen)
        in_order = dict(sorted(attributes.items(), key=lambda item: len(item[0])))
        return replace(now, attributes=in_order, states=states, clocks=self._clocks)
