"""Checksums that cost the same whatever the size of a value, and are the same in every process."""

import zlib
from array import array
from collections import UserDict, deque
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import NamedTuple

import numpy as np
import torch

from ...base.log import swallowing
from ..changes import Detail, Digest
from ..values import CONTAINERS, SCALARS, is_dense, tensor_bytes

_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_CODE = (type, FunctionType, MethodType, BuiltinFunctionType)
_PRINTABLE = (Decimal, Fraction, range, slice, torch.dtype)
NAMED = (*_CODE, *_PRINTABLE, Enum, PurePath, bytearray, array)
"""Values that a checkpoint does not hold, and that can still be told apart."""


class _Reach(NamedTuple):
    numbers: int
    """Of each array."""
    items: int
    """Of each container."""
    whole_bytes: int = 0
    """An array does not count its changes as a tensor does, so arrays are read whole up to this."""
    reads_devices: bool = False
    enters_objects: bool = False


_OF_BATCH = _Reach(numbers=64, items=16, enters_objects=True)
_REACHES = {
    Detail.FULL: _Reach(numbers=2**16, items=2**10, whole_bytes=16_000_000, reads_devices=True),
    Detail.DATA: _Reach(numbers=2**16, items=2**10, whole_bytes=1_000_000),
    Detail.SAMPLE: _Reach(numbers=64, items=3, reads_devices=True),
    Detail.DATA_SAMPLE: _Reach(numbers=64, items=3),
}
# A unit of work is about a microsecond.
_BYTES_PER_UNIT, _UNITS_PER_VALUE, _UNITS_PER_ARRAY = 1024, 3, 10


def of_batch(batch: object, earlier: int = 0) -> int:
    """Takes microseconds, and never waits for an accelerator."""
    return _Sampler(_OF_BATCH).checksum(batch, earlier)


def of_attribute(value: object) -> int:
    return read(value, Detail.FULL)[0].checksum


def read(value: object, detail: Detail) -> tuple[Digest, int]:
    """Its digest, and the units of work that it took."""
    sampler = _Sampler(_REACHES[detail])
    return Digest(sampler.checksum(value, 0), sampler.folders, 0, detail), sampler.work


def is_read_whole(tensor: torch.Tensor, detail: Detail) -> bool:
    return tensor.numel() <= _REACHES[detail].numbers and (detail.reads_devices or tensor.is_cpu)


class Checks:
    """A running checksum of a pass's batches, or of their indices, with its first and its recent values."""

    def __init__(self) -> None:
        self.restart({}, 0)

    def restart(self, known: dict[int, int], count: int) -> None:
        self._count, self._first = count, known.get(1)
        # Workers are given their indices well before their batches are used.
        self._recent = deque([known.get(count, 0)], maxlen=4096)
        self._indices: deque[tuple[int, object]] = deque(maxlen=256)

    def add(self, batch: object) -> None:
        checksum = self._recent[-1]
        with swallowing("take the checksum of a batch"):
            checksum = of_batch(batch, checksum & 0xFFFFFFFF)
        self._recent.append(checksum)
        self._count += 1
        if self._count == 1:
            self._first = checksum

    def add_indices(self, indices: object) -> None:
        """Every step pays for this, so it calls nothing of ours for the usual list of numbers."""
        self._indices.append((self._count, indices))
        if type(indices) is not list or not (indices and type(indices[0]) is type(indices[-1]) is int):
            return self.add(indices)
        try:
            self._recent.append(hash((self._recent[-1], *indices)))
        except TypeError:
            return self.add(indices)
        self._count += 1
        if self._count == 1:
            self._first = self._recent[-1]
        return None

    def indices_of(self, number: int) -> object | None:
        return dict(self._indices).get(number)

    def up_to(self, count: int) -> dict[int, int]:
        known = {1: self._first} if count and self._first is not None else {}
        if count and 0 <= self._count - count < len(self._recent):
            known[count] = self._recent[count - self._count - 1]
        return known

    def begins_as(self, saved: dict[int, int]) -> bool:
        return self._first is None or saved.get(1, self._first) == self._first

    def agree_with(self, saved: dict[int, int]) -> bool:
        return all(self.up_to(count).get(count, checksum) == checksum for count, checksum in saved.items())


class _Sampler:
    """Reads evenly spaced numbers of each array, and items of each container. Other objects count by their type."""

    def __init__(self, reach: _Reach) -> None:
        self._reach, self._numbers, self._items = reach, reach.numbers, reach.items
        self._whole_bytes_left = reach.whole_bytes
        self._values_left = 4 * reach.items
        self._numbers_left = 16 * reach.numbers
        self.folders = self.work = 0

    def checksum(self, value: object, checksum: int) -> int:
        for piece in self._pieces(value, depth=6):
            checksum = zlib.crc32(piece if isinstance(piece, bytes) else piece.encode(errors="replace"), checksum)
            self.work += _UNITS_PER_VALUE + len(piece) // _BYTES_PER_UNIT
        return checksum

    def _pieces(self, value: object, depth: int) -> Iterator[bytes | str]:
        self._values_left -= 1
        kind = type(value)
        if kind in SCALARS:
            yield self._scalar(value)
        elif kind in CONTAINERS:
            yield from self._container(value, depth)
        elif issubclass(kind, (torch.Tensor, np.ndarray, np.generic)):
            self.work += _UNITS_PER_ARRAY
            yield from self._array(value)
        elif issubclass(kind, (*_CONTAINERS, UserDict)):
            yield from self._container(value, depth)
        elif issubclass(kind, NAMED):
            if isinstance(value, PurePath):
                self._scalar(str(value))
            yield _name(value)
        elif self._reach.enters_objects and depth and hasattr(value, "__dict__"):
            yield from self._pieces(vars(value), depth - 1)
        else:
            yield kind.__name__

    def _scalar(self, value: object) -> bytes | str:
        if isinstance(value, str):  # a file can be the same one in another folder, such as a temporary one
            name = value[-256:].rpartition("/")[2]
            if len(name) < len(value):
                rest = value[: min(len(value) - len(name), 2**16)]
                self.folders = zlib.crc32(rest.encode(errors="replace"), self.folders)
            return name
        return value[:256] if isinstance(value, bytes) else repr(value)

    def _array(self, value: object) -> Iterator[bytes | str]:
        if is_dense(value):
            yield str(tuple(value.shape))
            if value.is_cpu or self._reach.reads_devices:
                yield tensor_bytes(spaced_numbers(value, self._places(value.numel()).step))
        elif isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.memmap):
            yield str(value.shape)
            if value.dtype.hasobject:
                return
            if value.nbytes <= self._whole_bytes_left:
                self._whole_bytes_left -= value.nbytes
                yield value.tobytes()
            else:
                yield np.asarray(value).flat[:: self._places(value.size).step].tobytes()

    def _places(self, size: int) -> range:
        # An odd step, which is unlikely to hit the same column of every row.
        places = range(0, size, size // max(min(self._numbers, self._numbers_left), 16) | 1)
        self._numbers_left -= len(places)
        return places

    def _container(self, value: object, depth: int) -> Iterator[bytes | str]:
        if type(value) not in CONTAINERS and isinstance(value, UserDict):
            value = value.data
        assert isinstance(value, _CONTAINERS)
        yield f"[{len(value)}"
        if isinstance(value, (list, tuple)):
            if value and type(value[0]) in (int, float):
                with suppress(ValueError, TypeError, OverflowError, RuntimeError):
                    self.work += min(len(value), self._numbers) // 16
                    yield np.array(value[:: self._places(len(value)).step], np.float64).tobytes()
                    return
            items = list(value[:: len(value) // self._items + 1])
        elif isinstance(value, (set, frozenset)):
            few = value if len(value) <= self._items else ()
            items = sorted(repr(item) for item in few if type(item) in SCALARS)
        else:
            items = list(islice(dict.items(value) if isinstance(value, dict) else value, self._items))
        for item in items:
            if not depth or self._values_left <= 0:
                return
            yield from self._pieces(item, depth - 1)


def _name(value: object) -> bytes | str:
    if isinstance(value, bytearray | array):
        return b"%d %b" % (len(value), bytes(value[:: len(value) // 2**16 + 1]))
    if isinstance(value, Enum | PurePath):
        return str(value.name)
    return repr(value) if isinstance(value, _PRINTABLE) else str(getattr(value, "__qualname__", ""))


def spaced_numbers(tensor: torch.Tensor, step: int) -> torch.Tensor:
    """Every ``step``th, without a copy of the whole. ``take`` would do that too, but MPS lacks it."""
    tensor = tensor.detach()
    if step == 1:
        return tensor
    if tensor.is_contiguous():
        return tensor.view(-1)[::step]
    places, indices = torch.arange(0, tensor.numel(), step), []
    for size in reversed(tensor.shape):
        indices.append((places % size).to(tensor.device))
        places = places // size
    return tensor[tuple(reversed(indices))]
