"""Copies and compares the value of one attribute, at a cost that does not grow with its size."""

from collections import deque
from collections.abc import Sized
from copy import copy
from typing import NamedTuple, cast

import numpy as np
import torch

from ..values import CONTAINERS, derived, is_dense, is_derived, is_trained
from . import fingerprints
from .in_place import Addresses, addresses
from .walk import MISSING, Slot, is_plain

MAX_ATTRIBUTE_BYTES = 16_000_000
MAX_DATA_BYTES = 1_000_000
NUMBERS = (int, float)
_MAX_COPIED_ITEMS = 200_000
_MAX_COPIED_BYTES = 1_000_000
_SMALL_BYTES = 256


class Observed(NamedTuple):
    slot: Slot
    value: object
    """A copy, as far as that is cheap."""
    version: int


class InitialValue(NamedTuple):
    """What an attribute was before training."""

    signature: object = MISSING
    addresses: Addresses = {}  # noqa: RUF012
    small_value: object = MISSING
    length: int = -1


def original_of(seen: Observed) -> InitialValue:
    if seen.slot.role == "helper":
        return InitialValue(signature(seen))
    return InitialValue(signature(seen), addresses(seen.slot), _if_small(seen.value), length_of(seen.value))


def length_of(value: object) -> int:
    return len(cast("Sized", value)) if type(value) in CONTAINERS else -1


def signature(seen: Observed) -> object:
    value = seen.value
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float:
        return "nan" if value != value else value
    if type(value) is str and seen.slot.role != "helper":  # a library's text may be a secret
        return value[:256]
    return (checksum(seen), seen.version) if is_plain(value) else checksum(seen)


def checksum(seen: Observed) -> int:
    """What is small enough to be stored is read whole."""
    is_small = seen.slot.is_data or seen.slot.role == "helper"
    return fingerprints.of_attribute(seen.value, MAX_DATA_BYTES if is_small else MAX_ATTRIBUTE_BYTES)


def is_flag(value: object) -> bool:
    """Also text, code and the like: what is compared and never restored."""
    if issubclass(type(value), fingerprints.NAMED):
        return True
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
    if type(value) is np.ndarray and value.nbytes <= _MAX_COPIED_BYTES:
        return value.copy()
    if is_dense(value) and value.nbytes <= _MAX_COPIED_BYTES:
        numbers = value.detach()
        return derived(numbers) if is_derived(value) else numbers.clone().requires_grad_(is_trained(value))
    return value


def _if_small(value: object) -> object:
    if type(value) in NUMBERS:
        return value
    if is_plain(value) and isinstance(value, torch.Tensor | np.ndarray):
        return value if (isinstance(value, np.ndarray) or is_dense(value)) and value.nbytes <= _SMALL_BYTES else MISSING
    return value if type(value) is list and len(value) <= 256 and is_plain(value) else MISSING
