"""Compares values by signatures, whose cost is bounded for each value and for a whole scan."""

from collections import deque
from collections.abc import Sized
from copy import copy
from typing import NamedTuple, cast

import numpy as np
import torch

from ...base.torch_internals.objects import version_of
from ..changes import UNKNOWN, Detail, Digest, Signature
from ..values import CONTAINERS, derived, is_dense, is_derived, is_trained
from . import fingerprints
from .walk import MISSING, Slot

NUMBERS = (int, float)
_MAX_COPIED_ITEMS = 200_000
MAX_COPIED_BYTES = 1_000_000


class Observed(NamedTuple):
    slot: Slot
    value: object
    """The slot's value, or a copy of what that was earlier."""
    version: int


def observe(slot: Slot) -> Observed:
    return Observed(slot, as_plain(slot.value), version_of(slot.value))


def as_plain(value: object) -> object:
    """A parameter that the checkpoint lacks is compared and stored as a tensor."""
    if type(value) is torch.nn.Parameter:
        return value.detach().requires_grad_(value.requires_grad)
    return value


class Signer:
    """Signs the values of one scan. Once its budget is spent, it reads only a sample of each."""

    def __init__(self, work: int) -> None:
        self._work_left = work

    @property
    def is_spent(self) -> bool:
        return self._work_left <= 0

    def charge(self, work: int) -> None:
        self._work_left -= work

    def detail_for(self, slot: Slot) -> Detail:
        if slot.is_data:
            return Detail.DATA_SAMPLE if self.is_spent else Detail.DATA
        return Detail.SAMPLE if self.is_spent else Detail.FULL

    def sign(self, value: object, detail: Detail, version: int = 0) -> Signature:
        if value is None or type(value) in (bool, int, float):
            return "nan" if value != value else cast("float | None", value)
        result, work = fingerprints.read(value, detail)
        self._work_left -= work
        if version and isinstance(value, torch.Tensor) and not fingerprints.is_read_whole(value, detail):
            return result._replace(version=version)
        return result

    def sign_for_later(self, seen: Observed) -> Signature:
        """For a comparison in the next life, where two samples that agree would prove nothing."""
        detail = self.detail_for(seen.slot)
        is_unread = isinstance(seen.value, torch.Tensor) and not (detail.reads_devices or seen.value.is_cpu)
        if is_unread or (detail.is_sample and (type(seen.value) in CONTAINERS or is_array(seen.value))):
            return UNKNOWN
        return self.sign(seen.value, detail, seen.version)


def digest_of(value: object, detail: Detail = Detail.FULL) -> Digest:
    return fingerprints.read(as_plain(value), detail)[0]


def matches(value: object, expected: Signature) -> bool:
    """Whether a value is what an earlier life has signed. A missing one counts as None."""
    value = None if value is MISSING else value
    if not isinstance(expected, Digest):
        now = Signer(1).sign(as_plain(value), Detail.FULL)
        # Format 2 has bare checksums for objects.
        return now.checksum == expected if isinstance(now, Digest) else now == expected
    found = digest_of(value, expected.detail)
    if type(value) is str and expected.folders not in (None, found.folders):
        return False
    return found.checksum == expected.checksum and expected.version in (0, version_of(value))


def length_of(value: object) -> int:
    return len(cast("Sized", value)) if type(value) in CONTAINERS else -1


def is_array(value: object) -> bool:
    return issubclass(type(value), (torch.Tensor, np.ndarray))


def is_single(value: object) -> bool:
    """Whether it holds one number at most."""
    if type(value) is torch.Tensor:
        return value.numel() <= 1
    if issubclass(type(value), (np.ndarray, np.generic)):
        array = cast("np.generic", value)
        return array.size <= 1 and array.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, complex) or length_of(value) == 0


def is_flag(value: object) -> bool:
    """Also text, code and the like: what is compared and never restored."""
    if issubclass(type(value), fingerprints.NAMED):
        return True
    items = value.values() if type(value) is dict and 0 < len(value) <= 16 else [value]
    return all(issubclass(type(item), bool | str | bytes) for item in items)


def copied(value: object, depth: int = 3) -> object:
    """A copy, as far as that is cheap. The tensors in a long list are shared."""
    if type(value) in CONTAINERS:
        assert isinstance(value, dict | list | tuple | deque | set | frozenset)
        result = copy(value) if len(value) <= _MAX_COPIED_ITEMS else value
        if depth and len(value) <= 256 and isinstance(result, dict | list):
            for key, item in list(result.items() if isinstance(result, dict) else enumerate(result)):
                if isinstance(result, dict) or type(item) in CONTAINERS or len(result) <= 16:
                    result[key] = copied(item, depth - 1)
        return result
    if type(value) is np.ndarray and value.nbytes <= MAX_COPIED_BYTES:
        return value.copy(order="K")
    if is_dense(value) and value.nbytes <= MAX_COPIED_BYTES:
        numbers = value.detach()
        return derived(numbers) if is_derived(value) else numbers.clone().requires_grad_(is_trained(value))
    return value
