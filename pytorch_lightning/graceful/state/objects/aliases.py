"""What training has made a second name for, such as a list of the weights' data, is one thing after a resume too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from ...base.torch_internals.objects import module_entries
from ..changes import Kept, Path
from .in_place import Member, address_of, is_in_memory, is_mutable
from .signatures import digest_of
from .walk import MISSING, type_is

Window = tuple[tuple[int, ...], tuple[int, ...], int, bool]
"""A view's shape, strides and offset in another tensor or array, and whether gradients flow through it."""


class Alias(NamedTuple):
    attribute: Path
    keys: Path
    origin: Path
    window: Window | None


class Stored(NamedTuple):
    path: Path
    parts: list[Member]
    kept: Kept


class _Origins:
    def __init__(self) -> None:
        self._objects: dict[int, Path] = {}
        self._by_storage: dict[int, list[tuple[Path, torch.Tensor]]] = defaultdict(list)

    def add(self, path: Path, part: object) -> None:
        self._objects.setdefault(id(part), path)
        if isinstance(part, torch.Tensor) and part.numel() and part.is_contiguous():
            sharing = self._by_storage[part.untyped_storage().data_ptr()]
            if len(sharing) < 16:
                sharing.append((path, part))

    def of(self, part: object) -> tuple[Path, Window | None] | None:
        if id(part) in self._objects:
            return self._objects[id(part)], None
        if isinstance(part, np.ndarray) and isinstance(base := part.base, np.ndarray) and id(base) in self._objects:
            return self._objects[id(base)], (part.shape, part.strides, address_of(part) - address_of(base), False)
        if isinstance(part, torch.Tensor) and part.numel() and (storage := part.untyped_storage().data_ptr()):
            span = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
            for path, whole in self._by_storage.get(storage, ()):
                offset = int(part.storage_offset() - whole.storage_offset())
                if part.dtype == whole.dtype and 0 <= offset <= whole.numel() - span:
                    return path, (tuple(part.shape), part.stride(), offset, part.requires_grad)
        return None


def find(stored: list[Stored], others: Iterable[tuple[Path, object]]) -> Iterator[tuple[object, ...]]:
    """Each alias among the parts that will be restored as copies, as a plain tuple."""
    parts = [(each.path, keys, part, keys in each.kept) for each in stored for keys, part in each.parts]
    copies = sorted((each for each in parts if not each[3]), key=lambda each: len(each[1]))
    if not copies:
        return
    origins, has_tensors = _Origins(), any(isinstance(each[2], torch.Tensor) for each in copies)
    for path, value in others:
        if has_tensors and type_is(value, torch.nn.Module):
            for name, entry, _ in module_entries(value, is_apart=True):
                if is_in_memory(entry):
                    origins.add((*path, name), entry)
        elif is_mutable(value):
            origins.add(path, value)
    for path, keys, part, is_kept in parts:
        if is_kept:
            origins.add((*path, *keys), part)
    for path, keys, part, _ in copies:
        if origin := origins.of(part):
            yield tuple(Alias(path, keys, *origin))
        else:
            origins.add((*path, *keys), part)


def in_place_of(copy: object, origin: object, window: Window | None) -> object:
    """``MISSING`` if the origin has come out otherwise than the copy, which is then the better of the two."""
    if window is not None:
        origin = _view(origin, window, like=copy)
    contents = origin.detach() if is_in_memory(origin) else origin
    return origin if digest_of(contents) == digest_of(copy) else MISSING


def _view(whole: object, window: Window, like: object) -> object:
    shape, strides, offset, has_gradient = window
    if is_in_memory(whole) and whole.is_contiguous():
        with torch.enable_grad():
            whole = whole if has_gradient else whole.detach()
            return whole.as_strided(shape, strides, whole.storage_offset() + offset)
    if type(whole) is np.ndarray and isinstance(like, np.ndarray) and whole.flags.c_contiguous:
        with suppress(ValueError, TypeError):  # it is smaller now
            return np.ndarray(shape, like.dtype, whole, offset, strides)
    return MISSING
