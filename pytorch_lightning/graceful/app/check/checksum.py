"""A checksum of a batch, a loss or a weight that is the same in every process."""

import numbers
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch

_DEPTH = 8


def checksum(value: object) -> int:
    total = 0
    for piece in _pieces(value, _DEPTH):
        total = zlib.crc32(piece, total)
    return total


def _pieces(value: object, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield from _tensor_pieces(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif value is None or isinstance(value, str | bytes | numbers.Number | np.generic):
        yield ascii(value).encode()
    elif depth:
        for part in _parts(value):
            yield from _pieces(part, depth - 1)


def _parts(value: object) -> list[object]:
    """Any other object counts by its attributes, since its ``repr`` may hold an address."""
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value.flat if isinstance(value, np.ndarray) else value)
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def _tensor_pieces(tensor: torch.Tensor) -> Iterator[bytes]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a rank answers for its own shard
        tensor = tensor.to_local()
    if tensor.is_nested:
        parts = list(tensor.unbind())
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        parts = [sparse.indices(), sparse.values()]
    else:
        parts = [tensor.dequantize() if tensor.is_quantized else tensor]
    for part in parts:
        # A fresh copy has unit strides, which a view as bytes needs; NumPy lacks types such as bfloat16.
        flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu").copy_(part.reshape(-1))
        yield flat.view(torch.uint8).numpy().tobytes()
