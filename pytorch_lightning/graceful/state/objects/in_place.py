"""What training has changed in place is restored in place, at any depth: an optimizer or a weight may share it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import islice
from typing import TypeGuard

import numpy as np
import torch

from ..changes import DictKey, Kept, Path
from ..values import CONTAINERS, SCALARS, is_dense, is_derived, is_trained
from .walk import MAX_PARTS, Slot, assign, child, type_is

MAX_ITEMS = 10_000
_KEYS = SCALARS | {tuple}

Member = tuple[Path, object]
"""With its keys inside the attribute."""
Addresses = dict[Path, tuple[int, int]]
"""For each part that can change: the object's id, and where its numbers are."""


def is_in_memory(value: object) -> TypeGuard[torch.Tensor]:
    return is_dense(value, (torch.Tensor, torch.nn.Parameter))


def is_mutable(value: object) -> bool:
    kind = type(value)
    return (kind in CONTAINERS and kind not in (tuple, frozenset)) or kind is np.ndarray or is_in_memory(value)


def item_bound(slot: Slot) -> int:
    """For an attribute that may be of any size."""
    return MAX_PARTS if slot.is_data else MAX_ITEMS


def mutable_parts(value: object, items_left: int) -> Iterator[Member]:
    queue: deque[Member] = deque([((), value)])
    while queue:
        keys, part = queue.popleft()
        if is_mutable(part):
            yield keys, part
        if type(part) in CONTAINERS and isinstance(part, dict | list | tuple | deque):
            items = list(islice(part.items() if isinstance(part, dict) else enumerate(part), items_left))
            items_left -= len(items)
            inner = ((key, item) for key, item in items if type(key) in _KEYS and type(item) not in SCALARS)
            queue += (((*keys, DictKey(key) if type(key) is str else key), item) for key, item in inner)


def addresses(value: object, most_items: int) -> Addresses:
    return {keys: (id(part), address_of(part)) for keys, part in mutable_parts(value, most_items)}


def address_of(part: object) -> int:
    if isinstance(part, np.ndarray):
        return part.ctypes.data
    return part.data_ptr() if isinstance(part, torch.Tensor) else 0


def kept_parts(parts: Iterable[Member], before: Addresses) -> Kept:
    """A new tensor can get the id of a freed one, but not its memory too while something else has that."""
    kept = {}
    for keys, part in parts if before else ():
        identity, address = before.get(keys, (0, 0))
        if identity == id(part) and (is_trained(part) or address == address_of(part)):
            kept[keys] = address == address_of(part)
    return kept


def merged(current: object, value: object, kept: Kept) -> object:
    """``value``, made of the kept parts of ``current``, which get its contents."""
    for keys in sorted(kept, key=len, reverse=True):
        part = reduce(child, keys, current)
        if _overwrite(part, reduce(child, keys, value), is_same_memory=kept[keys]):
            value = with_part(value, keys, part)
    return value


def with_part(container: object, keys: Path, part: object) -> object:
    """Changes what it can, and makes tuples anew."""
    if not keys:
        return part
    item = with_part(child(container, keys[0]), keys[1:], part)
    if isinstance(container, tuple):
        items = (item if index == keys[0] else each for index, each in enumerate(container))
        return tuple.__new__(type(container), items)
    assign(container, keys[0], item)
    return container


def _overwrite(current: object, value: object, is_same_memory: bool) -> bool:
    if type_is(current, torch.Tensor) and isinstance(value, torch.Tensor):
        return _overwrite_tensor(current, value.to(current.device), is_same_memory)
    if type(current) is not type(value) and (type(current), type(value)) != (defaultdict, dict):
        return False
    if isinstance(current, np.ndarray) and isinstance(value, np.ndarray):
        if (current.shape, current.dtype) != (value.shape, value.dtype):
            return False
        if current.flags.writeable:
            current[...] = value
    elif isinstance(current, list | deque) and isinstance(value, list | deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set) and isinstance(value, dict | set):
        current.clear()
        current.update(value)
    else:
        return False
    return True


def _overwrite_tensor(current: torch.Tensor, value: torch.Tensor, is_same_memory: bool) -> bool:
    if is_same_memory and (current.shape, current.dtype) == (value.shape, value.dtype):
        if is_derived(value) and not current.requires_grad:
            with torch.enable_grad():
                current.copy_(value)
        elif not (current.is_meta or torch.equal(current, value)):  # an expanded tensor, for one, cannot be written to
            current.detach().copy_(value.detach())
        return True
    if is_trained(current) or type_is(current, torch.nn.Parameter):
        current.data = value.detach()
        return True
    return False
