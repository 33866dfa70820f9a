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

import numpy as np
import torch

from ..values import SCALARS, is_dense, tensor_bytes

_CODE = (type, FunctionType, MethodType, BuiltinFunctionType)
_PRINTABLE = (Decimal, Fraction, range, slice, torch.dtype)
NAMED = (*_CODE, *_PRINTABLE, Enum, PurePath, bytearray, array)
"""Values that a checkpoint does not hold, and that can still be told apart."""


def of_batch(batch: object, earlier: int = 0) -> int:
    """Takes microseconds, and never waits for an accelerator."""
    return _Sampler(numbers=64, items=16, is_batch=True).checksum(batch, earlier)


def of_attribute(value: object, whole_bytes: int = 0) -> int:
    """An array does not count its changes as a tensor does, so up to ``whole_bytes`` of arrays are read whole."""
    return _Sampler(numbers=2**16, items=2**10, is_batch=False, whole_bytes=whole_bytes).checksum(value, 0)


class Checks:
    """A running checksum of a pass's batches, or of their indices, with its first and its recent values."""

    def __init__(self) -> None:
        self.restart({}, 0)

    def restart(self, known: dict[int, int], count: int) -> None:
        self._count, self._first = count, known.get(1)
        # Workers are given their indices well before their batches are used.
        self._recent = deque([known.get(count, 0)], maxlen=4096)

    def add(self, batch: object) -> None:
        checksum = self._recent[-1]
        with suppress(Exception):
            checksum = of_batch(batch, checksum & 0xFFFFFFFF)
        self._recent.append(checksum)
        self._count += 1
        if self._count == 1:
            self._first = checksum

    def add_indices(self, indices: object) -> None:
        """Every step pays for this, so it calls nothing of ours for the usual list of numbers."""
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

    def up_to(self, count: int) -> dict[int, int]:
        known = {1: self._first} if count and self._first is not None else {}
        if count and 0 <= self._count - count < len(self._recent):
            known[count] = self._recent[count - self._count - 1]
        return known

    def agree_with(self, saved: dict[int, int]) -> bool:
        return all(self.up_to(count).get(count, checksum) == checksum for count, checksum in saved.items())


class _Sampler:
    """Reads evenly spaced ``numbers`` of each array, and ``items`` of each container. Other objects count by type."""

    def __init__(self, numbers: int, items: int, is_batch: bool, whole_bytes: int = 0) -> None:
        self._numbers, self._items, self._is_batch = numbers, items, is_batch
        self._whole_bytes_left = whole_bytes
        self._values_left = 4 * items
        self._numbers_left = 16 * numbers

    def checksum(self, value: object, checksum: int) -> int:
        for piece in self._pieces(value, depth=6):
            checksum = zlib.crc32(piece if isinstance(piece, bytes) else piece.encode(errors="replace"), checksum)
        return checksum

    def _pieces(self, value: object, depth: int) -> Iterator[bytes | str]:
        self._values_left -= 1
        kind = type(value)
        if kind in SCALARS:
            yield self._scalar(value)
        elif issubclass(kind, torch.Tensor | np.ndarray | np.generic):
            yield from self._array(value)
        elif issubclass(kind, list | tuple | deque | set | frozenset | dict | UserDict):
            yield from self._container(value, depth)
        elif issubclass(kind, NAMED):
            yield _name(value)
        elif self._is_batch and depth and hasattr(value, "__dict__"):
            yield from self._pieces(vars(value), depth - 1)
        else:
            yield kind.__name__

    def _scalar(self, value: object) -> bytes | str:
        if isinstance(value, str):  # a file is the same one in another folder, such as a temporary one
            return value[-256:].rpartition("/")[2]
        return value[:256] if isinstance(value, bytes) else repr(value)

    def _array(self, value: object) -> Iterator[bytes | str]:
        if is_dense(value):
            yield str(tuple(value.shape))
            if value.is_cpu or not self._is_batch:
                flat = value.detach().view(-1) if value.is_contiguous() else value.detach()
                places = self._places(value.numel())
                yield tensor_bytes(flat[:: places.step] if flat.dim() == 1 else flat.take(_as_tensor(places, value)))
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
        value = value.data if isinstance(value, UserDict) else value
        assert isinstance(value, list | tuple | deque | set | frozenset | dict)
        yield f"[{len(value)}"
        if isinstance(value, list | tuple):
            if value and type(value[0]) in (int, float):
                with suppress(ValueError, TypeError, OverflowError, RuntimeError):
                    yield np.array(value[:: self._places(len(value)).step], np.float64).tobytes()
                    return
            items = list(value[:: len(value) // self._items + 1])
        elif isinstance(value, set | frozenset):
            few = value if len(value) <= self._items else ()
            items = sorted(repr(item) for item in few if type(item) in SCALARS)
        else:
            items = list(islice(dict.items(value) if isinstance(value, dict) else value, self._items))
        for item in items if depth else ():
            if self._values_left > 0:
                yield from self._pieces(item, depth - 1)


def _name(value: object) -> bytes | str:
    if isinstance(value, bytearray | array):
        return b"%d %b" % (len(value), bytes(value[:: len(value) // 2**16 + 1]))
    if isinstance(value, Enum | PurePath):
        return str(value.name)
    return repr(value) if isinstance(value, _PRINTABLE) else str(getattr(value, "__qualname__", ""))


def _as_tensor(places: range, beside: torch.Tensor) -> torch.Tensor:
    return torch.arange(places.start, places.stop, places.step, device=beside.device)
