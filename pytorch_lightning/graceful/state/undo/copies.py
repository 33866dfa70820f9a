"""Light copies of values, from which the values can be put back.

A copy keeps nothing alive that the user drops, apart from numbers and text. What is too large to copy gets a trace
that shows whether it has changed.
"""

import ctypes
import weakref
import zlib
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from copy import copy as shallow_copy
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import torch

from ...base.torch_internals.tensors import from_bytes, has_plain_memory, versions_of
from .. import generators
from ..values import SCALARS
from ..values import is_dense as is_dense_of

SMALL_BYTES = 256_000
_NOTE_BYTES = 1_000_000
_SAMPLE_SIZE = 64
_SAMPLE_BYTES = 1024
_CHECKED_BYTES = 16_000_000
_MOST_SCALARS = 512
_MOST_OBJECTS = 256
_MOST_CHECKED_ITEMS = 100_000
_MAX_DEPTH = 5
_DENSE = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = frozenset((torch.dtype, torch.device, torch.Size, type))
_CONTAINERS = (dict, list, tuple, deque, set)

Container = dict[object, object] | list[object] | tuple[object, ...] | deque[object] | set[object]
Mutable = dict[object, object] | list[object] | deque[object] | set[object]


class CannotPutBack(Exception):
    """The value has changed, and its copy does not have what it was."""


class UndoLog(ExitStack):
    """Takes back each change when it is closed."""

    has_changes = False

    def note(self, take_back: Callable[[], object]) -> None:
        self.has_changes = True
        self.callback(take_back)


class Copy(ABC):
    __slots__ = ()

    @abstractmethod
    def matches(self, value: object) -> bool:
        """A quick look, which waits for no device."""

    @abstractmethod
    def put_back(self, value: object, log: UndoLog) -> object:
        """Returns what belongs in the place that now holds ``value``: itself, where it could be changed in place."""


def matches(copied: object, value: object) -> bool:
    if isinstance(copied, Copy):
        return copied.matches(value)
    return copied is value or (type(copied) in SCALARS and type(copied) is type(value) and copied == value)


def put_back(copied: object, value: object, log: UndoLog) -> object:
    if isinstance(copied, Copy):
        return copied.put_back(value, log)
    return value if matches(copied, value) else copied


def is_dense(tensor: torch.Tensor) -> bool:
    return is_dense_of(tensor, _DENSE)


def have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(one, other) or bool(((one == other) | ((one != one) & (other != other))).all())


class Reference(Copy):
    __slots__ = ("_reference",)

    def __init__(self, value: object) -> None:
        self._reference = weakref.ref(value)

    def matches(self, value: object) -> bool:
        return value is not None and self._reference() is value

    def put_back(self, value: object, log: UndoLog) -> object:
        if (original := self._reference()) is None:
            raise CannotPutBack
        return original


class TensorTrace(Reference):
    """Of a tensor that is not copied. A sample of its numbers shows the changes that its version does not."""

    __slots__ = ("_sample", "_version")

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._version = self._version_of(tensor)
        self._sample = self._sample_of(tensor)

    @staticmethod
    def _version_of(tensor: torch.Tensor) -> list[int]:
        return [] if tensor.is_inference() else versions_of([tensor])

    @staticmethod
    def _sample_of(tensor: torch.Tensor) -> torch.Tensor | bytes | None:
        if has_plain_memory(tensor):
            return ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, _SAMPLE_BYTES))
        if not (is_dense(tensor) and tensor.is_contiguous()):
            return None
        count = min(tensor.numel(), _SAMPLE_SIZE)
        return tensor.detach().as_strided((count,), (tensor.numel() // (count or 1),)).clone()

    def matches(self, value: object) -> bool:
        if not super().matches(value):
            return False
        tensor = cast("torch.Tensor", value)
        return tensor.is_cpu and self._is_unchanged(tensor)

    def _is_unchanged(self, tensor: torch.Tensor) -> bool:
        before, now = self._sample, self._sample_of(tensor)
        if self._version != self._version_of(tensor):
            return False
        if isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor):
            return have_same_bits(before, now)
        return type(before) is type(now) and before == now

    def put_back(self, value: object, log: UndoLog) -> object:
        tensor = cast("torch.Tensor", super().put_back(value, log))
        if not self._is_unchanged(tensor):
            raise CannotPutBack
        return tensor


class _TensorCopy(Reference):
    __slots__ = ("_copied",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._reference = weakref.ref(tensor)
        self._copied: torch.Tensor | tuple[bytes, torch.dtype, torch.Size]
        if has_plain_memory(tensor):
            self._copied = ctypes.string_at(tensor.data_ptr(), tensor.nbytes), tensor.dtype, tensor.shape
        else:
            self._copied = tensor.detach().clone()

    @property
    def _numbers(self) -> torch.Tensor:
        if not isinstance(self._copied, torch.Tensor):
            content, dtype, shape = self._copied
            self._copied = from_bytes(content, dtype).view(shape).clone()
        return self._copied

    def matches(self, value: object) -> bool:
        is_same = super().matches(value) and self._numbers.is_cpu
        return is_same and have_same_bits(self._numbers, cast("torch.Tensor", value))

    def put_back(self, value: object, log: UndoLog) -> object:
        tensor = cast("torch.Tensor | None", self._reference())
        if tensor is None:
            is_equal = type(value) is torch.Tensor and is_dense(value) and have_same_bits(self._numbers, value)
            return value if is_equal else self._numbers
        if tensor.shape != self._numbers.shape:
            return self._numbers
        if not have_same_bits(tensor, self._numbers):
            now = tensor.detach().clone()
            log.note(lambda: _overwrite(tensor, now))
            _overwrite(tensor, self._numbers)
        return tensor


def _overwrite(tensor: torch.Tensor, numbers: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(numbers)


class _ArrayCopy(Reference):
    __slots__ = ("_numbers",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array)
        self._numbers = array.copy()

    def matches(self, value: object) -> bool:
        return super().matches(value) and cast("np.ndarray", value).tobytes() == self._numbers.tobytes()

    def put_back(self, value: object, log: UndoLog) -> object:
        array = cast("np.ndarray | None", self._reference())
        if array is None or array.shape != self._numbers.shape:
            return self._numbers
        if not self.matches(array):
            now = array.copy()
            log.note(lambda: np.copyto(array, now))
            np.copyto(array, self._numbers)
        return array


class _ArrayTrace(Reference):
    """Its checksum is from when it was first seen, so any change since then counts."""

    __slots__ = ("_checksum",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array)
        self._checksum = self._checksum_of(array)

    @staticmethod
    def _checksum_of(array: np.ndarray) -> int:
        if type(array) is not np.ndarray or not array.ndim:  # reading a mapped file could take long
            return 0
        return zlib.crc32(array[:: 1 + array.nbytes // _CHECKED_BYTES].flat[: _CHECKED_BYTES // 4].tobytes())

    def put_back(self, value: object, log: UndoLog) -> object:
        array = cast("np.ndarray", super().put_back(value, log))
        if self._checksum != self._checksum_of(array):
            raise CannotPutBack
        return array


class _GeneratorCopy(Copy):
    __slots__ = ("_generator", "_state")

    def __init__(self, generator: object) -> None:
        self._generator, self._state = generator, generators.state_of(generator)

    def matches(self, value: object) -> bool:
        return value is self._generator and generators.state_of(value) == self._state

    def put_back(self, value: object, log: UndoLog) -> object:
        if (now := generators.state_of(self._generator)) != self._state:
            log.note(lambda: generators.set_state(self._generator, now[1]))
            generators.set_state(self._generator, self._state[1])
        return self._generator


def _values(container: Container) -> Collection[object]:
    return dict.values(container) if isinstance(container, dict) else container


def _keys(container: Container) -> list[object] | None:
    return list(container) if isinstance(container, dict) else None


def _refill(container: Mutable, keys: list[object] | None, values: Iterable[object]) -> None:
    values = list(values)
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(keys or (), values, strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(values)
    else:
        container.extend(values)


def _replace_contents(container: Mutable, keys: list[object] | None, values: list[object], log: UndoLog) -> None:
    keys_now, values_now = _keys(container), list(_values(container))
    log.note(lambda: _refill(container, keys_now, values_now))
    _refill(container, keys, values)


def _in_order(container: Container) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


class _ContainerCopy(Copy):
    """A list or a dict cannot be referred to weakly, so it is known again by its address."""

    __slots__ = ("_address", "_items", "_keys", "_kind")

    def __init__(self, container: Container, items: list[object]) -> None:
        self._address, self._kind, self._keys, self._items = id(container), type(container), _keys(container), items

    def _has_same_places(self, value: object) -> bool:
        container = cast("Container", value)
        return type(value) is self._kind and len(container) == len(self._items) and _keys(container) == self._keys

    def matches(self, value: object) -> bool:
        return self._has_same_places(value) and all(map(matches, self._items, _in_order(cast("Container", value))))

    def put_back(self, value: object, log: UndoLog) -> object:
        container = cast("Container", value if type(value) is self._kind else [])
        now = _in_order(container)
        if self._keys is not None:
            now = [dict.get(container, key) if isinstance(container, dict) else None for key in self._keys]
        now += [None] * (len(self._items) - len(now))
        items = [put_back(copied, each, log) for copied, each in zip(self._items, now, strict=False)]
        if self._has_same_places(value) and all(old is new for old, new in zip(items, now, strict=True)):
            return value
        if issubclass(self._kind, tuple):
            return getattr(self._kind, "_make", self._kind)(items)
        target = cast("Mutable", value if container is value and id(value) == self._address else self._new(value))
        _replace_contents(target, self._keys, items, log)
        return target

    def _new(self, value: object) -> object:
        if type(value) is self._kind:
            return shallow_copy(value)
        if self._kind in (list, set, dict, OrderedDict, Counter):
            return self._kind()
        raise CannotPutBack


class _Prefix(NamedTuple):
    """A checksum of which objects a container starts with."""

    length: int
    checksum: int

    @classmethod
    def of(cls, container: Container, length: int) -> "_Prefix":
        return cls(length, hash(tuple(map(id, islice(_values(container), min(length, _MOST_CHECKED_ITEMS))))))


class _ContainerTrace(Copy):
    """Of a long container, which can be put back if it has only grown."""

    __slots__ = ("_address", "_first", "_length", "_prefix")

    def __init__(self, container: Container, prefix: _Prefix, first: object) -> None:
        self._address, self._length, self._prefix, self._first = id(container), len(container), prefix, first

    def matches(self, value: object) -> bool:
        container = cast("Container", value)
        if id(value) != self._address or not issubclass(type(value), _CONTAINERS) or len(container) != self._length:
            return False
        is_same = self._length > _MOST_SCALARS or self._prefix == _Prefix.of(container, self._length)
        return is_same and matches(self._first, next(iter(_values(container))))

    def put_back(self, value: object, log: UndoLog) -> object:
        container = cast("Mutable", value)
        if id(value) != self._address or not issubclass(type(value), _CONTAINERS) or len(container) < self._length:
            raise CannotPutBack
        first, first_log = next(iter(_values(container))), UndoLog()
        with first_log:  # a loop that changes the items in place begins with this one
            is_intact = put_back(self._first, first, first_log) is first and not first_log.has_changes
        if not is_intact or self._prefix != _Prefix.of(container, self._prefix.length):
            raise CannotPutBack
        if len(container) > self._length:
            if isinstance(container, set):
                raise CannotPutBack
            keys = _keys(container)
            _replace_contents(container, keys and keys[: self._length], _in_order(container)[: self._length], log)
        return value


class Copier:
    """``on_object`` hears of each object that is only referred to."""

    def __init__(self, on_object: Callable[[object], object]) -> None:
        self._on_object = on_object
        self._bytes_left = self._most_tensors = 0
        self._prefixes: dict[int, _Prefix] = {}
        self._arrays: dict[int, _ArrayTrace] = {}

    def begin(self, most_tensors: int) -> None:
        """Before each note. A container of more tensors than ``most_tensors`` is only traced."""
        self._bytes_left, self._most_tensors = _NOTE_BYTES, most_tensors

    def of_attributes(self, attributes: Mapping[str, object], skipped: Collection[str]) -> dict[str, object]:
        return {
            name: value if type(value) in SCALARS else self.of(value)
            for name, value in list(attributes.items())
            if name not in skipped
        }

    def of(self, value: object, depth: int = 0) -> object:
        kind = type(value)
        if kind in SCALARS or kind in _CONSTANTS:
            return value
        if issubclass(kind, torch.Tensor):
            tensor = cast("torch.Tensor", value)
            return _TensorCopy(tensor) if is_dense(tensor) and self._affords(tensor.nbytes) else TensorTrace(tensor)
        if issubclass(kind, _CONTAINERS):
            return self._of_container(cast("Container", value), depth)
        if issubclass(kind, np.ndarray):
            return self._of_array(cast("np.ndarray", value))
        if generators.is_generator(value):
            return _GeneratorCopy(value)
        self._on_object(value)
        return Reference(value) if kind.__weakrefoffset__ else value

    def _affords(self, size: int) -> bool:
        if size > min(SMALL_BYTES, self._bytes_left):
            return False
        self._bytes_left -= size
        return True

    def _of_array(self, array: np.ndarray) -> Copy:
        if type(array) is np.ndarray and not array.dtype.hasobject and self._affords(array.nbytes):
            return _ArrayCopy(array)
        if id(array) not in self._arrays or not self._arrays[id(array)].matches(array):
            self._arrays[id(array)] = _ArrayTrace(array)
        return self._arrays[id(array)]

    def _of_container(self, container: Container, depth: int) -> Copy:
        length = len(container)
        if length <= _MOST_SCALARS and SCALARS.issuperset(map(type, _values(container))):
            self._prefixes.pop(id(container), None)
            return _ContainerCopy(container, _in_order(container))
        first = next(iter(_values(container)))
        is_cheap = not issubclass(type(first), (torch.Tensor, np.ndarray, *_CONTAINERS))
        if depth < _MAX_DEPTH and length <= max(self._most_tensors >> depth, _MOST_OBJECTS if is_cheap else 4):
            self._prefixes.pop(id(container), None)
            return _ContainerCopy(container, [self.of(each, depth + 1) for each in _in_order(container)])
        copied = self.of(first, depth + 1) if depth < _MAX_DEPTH else _ANYTHING
        return _ContainerTrace(container, self._prefix_of(container), copied)

    def _prefix_of(self, container: Container) -> _Prefix:
        """That of a very long container is renewed only as it grows, so a change since then counts too."""
        length = len(container)
        if length <= _MOST_SCALARS:
            self._prefixes.pop(id(container), None)
            return _Prefix.of(container, length)
        known = self._prefixes.get(id(container))
        if known is None or not known.length <= length <= known.length * 1.25:
            known = self._prefixes[id(container)] = _Prefix.of(container, length)
        return known


class _Anything(Copy):
    """Below the depth to which containers are followed."""

    def matches(self, value: object) -> bool:
        return True

    def put_back(self, value: object, log: UndoLog) -> object:
        return value


_ANYTHING = _Anything()
