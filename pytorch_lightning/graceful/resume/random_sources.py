"""Turns the state of each kind of random generator into portable bytes, and back.

Workers record their state after every batch, and asking for it takes tens of microseconds for each generator. So each
source also has a cheap ``stamp``, which changes whenever its state does. A Mersenne Twister changes either its position
or all of its words, so its stamp is the raw memory of the position, the words next to it, and any spare Gaussian.
"""

import ctypes
import json
import math
import struct
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

_PYTHON_STATE = struct.Struct("<625Id")
_WORDS_BYTES = 624 * 4
_STAMP_BYTES = 48


class Source(Protocol):
    def stamp(self) -> object: ...
    def get(self) -> bytes: ...
    def set(self, state: bytes) -> None: ...


def _memory(address: int, size: int = _STAMP_BYTES) -> Any:
    return (ctypes.c_char * size).from_address(address)


class TorchSource:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        offset = _torch_seed_offset() if generator.device.type == "cpu" else None
        self._views = None if offset is None else _torch_views(generator, offset)

    def stamp(self) -> object:
        return self.get() if self._views is None else b"".join(self._views)

    def get(self) -> bytes:
        state: bytes = self._generator.get_state().numpy().tobytes()
        return state

    def set(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _torch_views(generator: Any, seed_offset: int) -> tuple[Any, Any]:
    """The seed, the position and the first words; and the two spare Gaussians that follow the words."""
    seed = generator._cdata + seed_offset
    return _memory(seed), _memory(seed + 24 + _WORDS_BYTES, 24)


@cache
def _torch_seed_offset() -> int | None:
    """The layout is torch's own business, so it is tried out on a generator of ours. None: it is not what we know."""
    seed = 0x1122_3344_5566_7788
    trial: Any = torch.Generator("cpu").manual_seed(seed)
    offset: int = _memory(trial._cdata, 256).raw.find(struct.pack("=Q", seed)) if hasattr(trial, "_cdata") else -1
    if offset < 0:
        return None
    views, stamps = _torch_views(trial, offset), set()
    for _ in range(4):  # every other draw takes only the spare
        torch.randn(1, generator=trial, device="cpu", dtype=torch.float64)
        stamps.add(b"".join(views))
    return offset if len(stamps) == 4 else None


class DeviceGenerator:
    """An accelerator's default generator, behind the interface of a ``torch.Generator``."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def get_state(self) -> Any:
        return getattr(torch, self.device.type).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        getattr(torch, self.device.type).set_rng_state(state, self.device)


class PythonSource:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._view = _memory(id(generator) + object.__basicsize__)  # torch runs on CPython only

    def stamp(self) -> object:
        return self._view.raw, self._generator.gauss_next

    def get(self) -> bytes:
        _, words, gauss = self._generator.getstate()
        return _PYTHON_STATE.pack(*words, math.nan if gauss is None else gauss)

    def set(self, state: bytes) -> None:
        *words, gauss = _PYTHON_STATE.unpack(state)
        self._generator.setstate((3, tuple(words), None if math.isnan(gauss) else gauss))


class NumPySource:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._is_legacy = isinstance(generator, np.random.RandomState)
        self._bits: Any = None
        self._views: tuple[Any, Any] | None = None

    def stamp(self) -> object:
        if self._generator._bit_generator is not self._bits:
            self._bits, self._views = self._generator._bit_generator, None
            if type(self._bits) is np.random.MT19937:
                # The position follows the words, and a RandomState keeps its spare Gaussian in its own object.
                end, header = self._bits.ctypes.state_address + _WORDS_BYTES + 4, object.__basicsize__
                own = _memory(id(self._generator) + header, type(self._generator).__basicsize__ - header)
                self._views = _memory(end - _STAMP_BYTES), own
        return self.get() if self._views is None else b"".join(self._views)

    def get(self) -> bytes:
        bits = self._generator._bit_generator
        state = self._generator.get_state(legacy=False) if self._is_legacy else bits.state
        key = state["state"].pop("key").astype("<u4").tobytes() if type(bits) is np.random.MT19937 else b""
        return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + key

    def set(self, state: bytes) -> None:
        text, _, key = state.partition(b"\n")
        fields = json.loads(text)
        if key:
            fields["state"]["key"] = np.frombuffer(key, "<u4")
        if self._is_legacy:
            self._generator.set_state(fields)
        else:
            self._generator.bit_generator.state = fields


class CounterSource:
    """An integer attribute that an order is derived from."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def stamp(self) -> object:
        return self.get()

    def get(self) -> bytes:
        value = getattr(self._owner, self._name, None)
        return str(value).encode() if type(value) is int else b""

    def set(self, state: bytes) -> None:
        if state:
            vars(self._owner)[self._name] = int(state)
