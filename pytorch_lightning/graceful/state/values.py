"""Turns plain values into bytes and back, without ever running code that the bytes name.

Plain are numbers, text, tensors, arrays, and containers of these, also as mappings, named tuples and dataclasses.
"""

import dataclasses
import io
import math
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial, reduce
from operator import attrgetter, countOf
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..base.log import note_swallowed
from ..base.torch_internals.tensors import has_storage
from .changes import STORED_TYPES

if TYPE_CHECKING:
    from typing_extensions import Buffer

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
CONTAINERS = frozenset((list, tuple, set, frozenset, dict, OrderedDict, defaultdict, Counter, deque))
_NUMPY_TYPES = (torch.float32, torch.int64, torch.float64, torch.float16, torch.int32, torch.uint8, torch.bool)
_STORED_NAMES = {kind: name for name, kind in STORED_TYPES.items()}
_LONG_LIST = 1024


class Unstorable(Exception):
    """Says why, in words that can follow the name of the value."""


class DeviceMove(NamedTuple):
    source: str | None
    """The kind of device whose tensors move, or None for all."""
    target: torch.device


def dumps(value: object, limit: float = math.inf) -> bytes:
    file = _LimitedFile(limit)
    pickler = _Pickler(file, protocol=4)
    pickler.file = file
    pickler.fast = True  # no memo, which would keep a copy of every tensor alive
    try:
        pickler.dump(value)
    except Unstorable:
        raise
    except Exception as error:
        note_swallowed(error, "store a value")
        raise Unstorable("holds objects that a checkpoint cannot") from error
    return file.getvalue()


def loads(data: bytes, on_gradient: Callable[[], None] | None = None, move: DeviceMove | None = None) -> object:
    """``on_gradient`` hears of a gradient that reaches a tensor whose graph has stayed behind."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.on_gradient, unpickler.move = on_gradient, move
    return unpickler.load()


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.is_cpu and tensor.dtype in _NUMPY_TYPES and not tensor.is_neg():
        return tensor.detach().numpy().tobytes()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def is_dense(value: object, kinds: tuple[type, ...] = (torch.Tensor,)) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary tensor: no shard or other subclass, and with its numbers in one block."""
    if type(value) not in kinds or not isinstance(value, torch.Tensor):
        return False
    is_special = value.is_quantized or value.is_nested or value.is_meta
    return value.layout == torch.strided and not is_special and has_storage(value)


def is_derived(value: object) -> bool:
    return type(value) is torch.Tensor and not value.is_leaf


def is_trained(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def is_list_of_numbers(value: object) -> TypeGuard[list[torch.Tensor]]:
    """Whether it is a long list of like tensors of one number each, such as losses, which is stored as one tensor."""
    if type(value) is not list or len(value) <= _LONG_LIST or not is_dense(first := value[0]) or first.numel() != 1:
        return False
    if is_trained(first) or set(map(type, value)) != {torch.Tensor}:
        return False
    traits = ("shape", "dtype", "is_cpu", "requires_grad") + (("is_leaf",) if first.requires_grad else ())
    return all(countOf(map(attrgetter(name), value), getattr(first, name)) == len(value) for name in traits)


class Stacked:
    """Has ``dumps`` store such a list as one tensor. It is loaded as a list."""

    def __init__(self, items: list[torch.Tensor]) -> None:
        self.items = items


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: float) -> None:
        self.limit = limit

    def expect(self, size: int) -> None:
        if self.tell() + size > self.limit:
            raise Unstorable(f"is larger than {self.limit / 1e6:.2g} MB")

    def write(self, data: "Buffer") -> int:
        self.expect(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(pickle.Pickler):
    file: _LimitedFile

    def reducer_override(self, value: object) -> object:  # type: ignore[override]
        """Asked about all but the simplest built-in types."""
        kind = type(value)
        if kind in _STORED_NAMES:
            fields = (value.value,) if isinstance(value, Enum) else value if isinstance(value, tuple) else (str(value),)
            return typed, (_STORED_NAMES[kind], *fields)
        if type(value) is Stacked:
            _refuse_device_in_worker(value.items[0])
            with torch.no_grad():
                return unstacked, (torch.stack(value.items), is_derived(value.items[0]))
        if is_dense(value):
            _refuse_device_in_worker(value)
            self.file.expect(value.nbytes)
            if is_derived(value):
                return derived, (value.detach(),)
            if is_trained(value) or not value.is_contiguous():
                order = sorted(range(value.dim()), key=value.stride, reverse=True)
                return arranged, (value.detach().permute(order).contiguous(), order, is_trained(value))
            return tensor, (tensor_bytes(value), str(value.dtype), tuple(value.shape), value.device.type)
        if (
            issubclass(kind, np.ndarray | np.generic)
            and isinstance(value, np.ndarray | np.generic)
            and value.dtype.kind in "biufcSUmM"
        ):
            self.file.expect(value.nbytes)
            return array, (value.tobytes(), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None)
        if kind in CONTAINERS or kind is complex or any(value is known for known in _CALLABLES.values()):
            return NotImplemented
        if is_record(kind) and _class_named(kind.__module__, kind.__qualname__) is kind:
            items = tuple(value) if isinstance(value, tuple) else dict(value) if isinstance(value, dict) else None
            return record, (kind.__module__, kind.__qualname__, items, {} if isinstance(value, tuple) else vars(value))
        raise Unstorable(f"holds a {kind.__name__}, which a checkpoint cannot")


def _refuse_device_in_worker(value: torch.Tensor) -> None:
    if not value.is_cpu and get_worker_info() is not None:
        raise Unstorable("is on an accelerator, which a worker must not touch")


class _Unpickler(pickle.Unpickler):
    on_gradient: Callable[[], None] | None
    move: DeviceMove | None

    def find_class(self, module: str, name: str) -> object:
        if name in ("derived", "unstacked"):
            return partial(cast("Callable[..., object]", _CALLABLES[name]), on_gradient=self.on_gradient)
        return partial(tensor, move=self.move) if name == "tensor" else _CALLABLES[name]


# The next seven are part of the stored format, by their names.


def typed(name: str, *fields: object) -> object:
    return STORED_TYPES[name](*fields)


def unstacked(stack: torch.Tensor, has_graph: bool, on_gradient: Callable[[], None] | None = None) -> object:
    return [derived(item.clone(), on_gradient) if has_graph else item.clone() for item in stack]


def tensor(
    data: bytes, dtype: str, shape: tuple[int, ...], device: str, move: DeviceMove | None = None
) -> torch.Tensor:
    flat = torch.empty(math.prod(shape), dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
    flat.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    if move is not None and move.source in (None, device):
        return flat.reshape(shape).to(move.target)
    is_there = hasattr(torch, device) and getattr(torch, device).is_available()
    return flat.reshape(shape).to(device if is_there else "cpu")


def arranged(contiguous: torch.Tensor, order: list[int], requires_grad: bool) -> torch.Tensor:
    """With its dimensions in memory as they were, such as channels last, which decides the order of additions."""
    return contiguous.permute([order.index(each) for each in range(len(order))]).detach().requires_grad_(requires_grad)


def derived(numbers: torch.Tensor, on_gradient: Callable[[], None] | None = None) -> torch.Tensor:
    """With a graph of one step in the place of the one that it had, so that ``backward`` does not refuse it."""
    numbers.requires_grad_()
    if on_gradient is not None:
        numbers.register_hook(lambda _: on_gradient())
    with torch.enable_grad():
        return numbers.clone()


def array(data: bytes, dtype: str, shape: tuple[int, ...] | None) -> object:
    flat = np.frombuffer(data, dtype).copy()
    return flat[0] if shape is None else flat.reshape(shape)


def record(module: str, name: str, items: Mapping[object, object] | None, attributes: dict[str, object]) -> object:
    kind = _class_named(module, name)
    if kind is None or not is_record(kind):
        raise Unstorable(f"holds a {name}, which is not defined here")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items or ())
    base = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
    made: object = base.__new__(kind)
    for key, item in (items or {}).items():
        cast("type[dict[object, object]]", base).__setitem__(cast("dict[object, object]", made), key, item)
    vars(made).update(attributes)
    return made


def is_record(kind: type) -> bool:
    if issubclass(kind, defaultdict | torch.nn.Module | type):
        return False
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _class_named(module: str, name: str) -> type | None:
    """Only among what is imported already."""
    found = reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else None


_CALLABLES: dict[str, object] = {
    known.__name__: known
    for group in ((typed, unstacked, tensor, arranged, derived, array, record, complex, int, float), CONTAINERS)
    for known in group
}
