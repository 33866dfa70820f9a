"""Copies and compares the value of one attribute, at a cost that does not grow with its size."""

from collections import deque
from copy import copy
from typing import NamedTuple

import numpy as np
import torch

from . import fingerprints
from .values import CONTAINERS, is_dense, is_trained
from .walk import MISSING, Slot, is_plain

_MAX_COPIED_ITEMS = 200_000
_MAX_COPIED_BYTES = 1_000_000
_SMALL_BYTES = 256


class Seen(NamedTuple):
    slot: Slot
    value: object
    """A copy, as far as that is cheap."""
    version: int


def signature(seen: Seen) -> object:
    value = seen.value
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float:
        return "nan" if value != value else value
    if type(value) is str:
        return value[:256]
    return (fingerprints.of_attribute(value), seen.version) if is_plain(value) else fingerprints.of_attribute(value)


def is_flag(value: object) -> bool:
    items = value.values() if type(value) is dict and 0 < len(value) <= 16 else [value]
    return all(issubclass(type(item), bool | str | bytes) for item in items)


def copied(value: object, depth: int = 3) -> object:
    """Tensors in a list are not copied: a list grows, but what is in it hardly ever changes."""
    kind = type(value)
    if kind is torch.nn.Parameter and isinstance(value, torch.Tensor):
        return copied(value.detach().requires_grad_(value.requires_grad))
    if kind in CONTAINERS:
        assert isinstance(value, dict | list | tuple | deque | set | frozenset)
        result = copy(value) if len(value) <= _MAX_COPIED_ITEMS else value
        if depth and len(value) <= 256 and isinstance(result, dict | list):
            for key, item in list(result.items() if isinstance(result, dict) else enumerate(result)):
                is_weight = type(item) is torch.nn.Parameter  # it is followed on its own, or the checkpoint has it
                if not is_weight and (isinstance(result, dict) or type(item) in CONTAINERS or len(result) <= 16):
                    result[key] = copied(item, depth - 1)
        return result
    if kind is torch.Tensor or kind is np.ndarray:
        assert isinstance(value, torch.Tensor | np.ndarray)
        if isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _MAX_COPIED_BYTES else value
        if is_dense(value) and value.nbytes <= _MAX_COPIED_BYTES:
            return value.detach().clone().requires_grad_(is_trained(value))
    return value


def if_small(value: object) -> object:
    if type(value) in (int, float):
        return value
    if is_plain(value) and isinstance(value, torch.Tensor | np.ndarray):
        return value if (isinstance(value, np.ndarray) or is_dense(value)) and value.nbytes <= _SMALL_BYTES else MISSING
    return value if type(value) is list and len(value) <= 256 and is_plain(value) else MISSING
