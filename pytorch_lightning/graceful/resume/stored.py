"""The format of our state in a checkpoint. A change here needs a new version, and a way to read the old one."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

KEY = "lightning_graceful"
FORMAT = 1
_BYTES = "__bytes__"
_SCALARS = (type(None), bool, int, float, str)

State = dict[str, Any]


class UnusableState(Exception):
    """Says why the state in a checkpoint cannot be used."""


def pack(ranks: list[State]) -> State:
    return {"format": FORMAT, "checksum": fingerprint(ranks), "ranks": _encode(ranks)}


def unpack(stored: object) -> list[State]:
    if not isinstance(stored, dict) or "format" not in stored:
        raise UnusableState(f"its '{KEY}' entry is damaged (it has no format version)")
    if stored["format"] != FORMAT:
        raise UnusableState(
            f"its '{KEY}' entry has format {stored['format']!r}, and this lightning-graceful reads format {FORMAT};"
            " upgrade the package"
        )
    ranks: list[State] = _decode(stored.get("ranks"))
    if not ranks or fingerprint(ranks) != stored.get("checksum"):
        raise UnusableState(f"its '{KEY}' entry is damaged (the checksum does not match)")
    return ranks


def is_plain(value: object) -> bool:
    """Whether ``torch.load(weights_only=True)`` can read it back."""
    if type(value) in (list, tuple, dict):
        items: Any = value.items() if isinstance(value, dict) else value
        return all(map(is_plain, items))
    return type(value) in (*_SCALARS, bytes, torch.Tensor)


def fingerprint(value: object) -> int:
    """A checksum of nested containers, numbers, text and arrays. Other objects count as all alike."""
    checksum = 0
    for piece in _pieces(value):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta):
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
            yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield b"" if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        yield b"["
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{value!a},".encode() if type(value) in _SCALARS else b"?"


def _encode(value: Any) -> Any:
    # Older torch cannot load `bytes` with `weights_only=True`.
    if type(value) is bytes:
        return {_BYTES: torch.from_numpy(np.frombuffer(value, np.uint8).copy())}
    return _map_items(_encode, value)


def _decode(value: Any) -> Any:
    if type(value) is dict and isinstance(value.get(_BYTES), torch.Tensor):
        return value[_BYTES].cpu().numpy().tobytes()
    return _map_items(_decode, value)


def _map_items(convert: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
