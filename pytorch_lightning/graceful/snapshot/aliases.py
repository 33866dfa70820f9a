"""What training has made a second name for, such as a list of the weights' data, is one thing after a resume too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch

from ..torch_internals.objects import module_entries
from . import fingerprints
from .in_place import Kept, is_in_memory, mutable_parts
from .walk import MISSING, Path, Slot, type_is

Window = tuple[tuple[int, ...], tuple[int, ...], int, bool]
"""A view's shape, strides and offset in another tensor, and whether gradients flow through it."""


class Alias(NamedTuple):
    attribute: Path
    keys: Path
    origin: Path
    window: Window | None


class _Origins:
    def __init__(self) -> None:
        self._objects: dict[int, Path] = {}
        self._by_storage: dict[int, list[tuple[Path, torch.Tensor]]] = defaultdict(list)

    def add(self, path: Path, part: object) -> None:
        self._objects.setdefault(id(part), path)
        if isinstance(part, torch.Tensor) and part.numel() and part.is_contiguous():
            sharing = self._by_storage[part.untyped_storage().data_ptr()]
            sharing += [(path, part)] * (len(sharing) < 16)

    def of(self, part: object) -> tuple[Path, Window | None] | None:
        if id(part) in self._objects:
            return self._objects[id(part)], None
        if isinstance(part, torch.Tensor) and part.numel() and (storage := part.untyped_storage().data_ptr()):
            span = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
            for path, whole in self._by_storage.get(storage, ()):
                offset = int(part.storage_offset() - whole.storage_offset())
                if part.dtype == whole.dtype and 0 <= offset <= whole.numel() - span:
                    return path, (tuple(part.shape), part.stride(), offset, part.requires_grad)
        return None


def find(restored: list[tuple[Slot, Kept]], others: Iterable[Slot]) -> Iterator[tuple[object, ...]]:
    """Each alias among the parts that will be restored as copies, as a plain tuple."""
    parts = [(slot, keys, part, keys in kept) for slot, kept in restored for keys, part in mutable_parts(slot)]
    copies = sorted((each for each in parts if not each[3]), key=lambda each: len(each[1]))
    origins = _Origins()
    for slot in others if copies else ():
        if type_is(slot.value, torch.nn.Module):
            for name, entry, _ in module_entries(slot.value, is_apart=True):
                if is_in_memory(entry):
                    origins.add((*slot.path, name), entry)
        elif (first := next(mutable_parts(slot), None)) and not first[0]:
            origins.add(slot.path, slot.value)
    for slot, keys, part, is_kept in parts if copies else ():
        if is_kept:
            origins.add((*slot.path, *keys), part)
    for slot, keys, part, _ in copies:
        if origin := origins.of(part):
            yield tuple(Alias(slot.path, keys, *origin))
        else:
            origins.add((*slot.path, *keys), part)


def in_place_of(copy: object, origin: object, window: Window | None) -> object:
    """``MISSING`` if the origin has come out otherwise than the copy, which is then the better of the two."""
    if window is not None:
        if not (is_in_memory(origin) and isinstance(origin, torch.Tensor) and origin.is_contiguous()):
            return MISSING
        shape, strides, offset, has_gradient = window
        with torch.enable_grad():
            whole = origin if has_gradient else origin.detach()
            origin = whole.as_strided(shape, strides, origin.storage_offset() + offset)
    contents = cast("torch.Tensor", origin).detach() if is_in_memory(origin) else origin
    return origin if fingerprints.of_attribute(contents) == fingerprints.of_attribute(copy) else MISSING
