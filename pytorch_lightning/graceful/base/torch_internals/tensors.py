"""What torch keeps private about a module's tensors, in forms that are quick enough for every step."""

from collections.abc import Iterable
from operator import attrgetter
from typing import cast

import torch

_version = attrgetter("_version")
flatten = torch._C._nn.flatten_dense_tensors
"""Of a single tensor it returns a view, and of several a copy."""


def versions_of(tensors: Iterable[object]) -> list[int]:
    """Each counts a tensor's changes in place, apart from those through ``.data``."""
    return list(map(_version, tensors))


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in module._parameters.values() if each is not None]


def own_submodules(module: torch.nn.Module) -> dict[str, object]:
    return cast("dict[str, object]", module._modules)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its numbers are the bytes at ``data_ptr()``. Reading those is much quicker than any operator."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not is_special and tensor.is_contiguous() and tensor.data_ptr() != 0 and has_storage(tensor)


def has_storage(tensor: torch.Tensor) -> bool:
    """Sharding and offloading free a tensor's memory, and leave its shape. Reading it would crash the process."""
    return tensor.untyped_storage().nbytes() > tensor.storage_offset() * tensor.itemsize or not tensor.numel()


def from_bytes(content: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
