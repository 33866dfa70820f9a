"""Finds random generators, and turns their state into portable bytes and back."""

import ctypes
import json
import math
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_ENTRY = struct.Struct("<HI")
_PYTHON_STATE = struct.Struct("<625Id")
_MERSENNE_BYTES = 625 * 4
_STAMP_BYTES = 9 * 4
# Attributes through which loaders, samplers and datasets wrap each other, and those that they derive an order from.
_PARTS = ("batch_sampler", "sampler", "dataset", "datasets")
_COUNTERS = ("seed", "_seed", "epoch", "_epoch", "current_epoch")


# Workers record their state after every batch, so these classes read memory where the official way is slow: it takes
# 15 us for a tensor's bytes, 20 us for Python's state and 60 us for NumPy's. A Mersenne Twister changes either its
# position or all of its words, so the position and the words next to it, the stamp, tell whether to ask again.


def _view(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


class _Torch:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def get(self) -> bytes:
        state = self._generator.get_state()
        copied: bytes = _view(state.data_ptr(), state.nbytes).raw
        return copied

    def set(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class _Device:
    """An accelerator's default generator, behind the interface of a ``torch.Generator``."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get_state(self) -> Any:
        return getattr(torch, self._device.type).get_rng_state(self._device).cpu().contiguous()

    def set_state(self, state: torch.Tensor) -> None:
        getattr(torch, self._device.type).set_rng_state(state, self._device)


class _Python:
    def __init__(self, generator: random.Random) -> None:
        self._generator = generator
        self._last: tuple[object, bytes] = (None, b"")
        self._memory = _view(id(generator) + object.__basicsize__, _STAMP_BYTES)  # torch runs on CPython only

    def get(self) -> bytes:
        generator: Any = self._generator
        stamp = (self._memory.raw, generator.gauss_next)
        if stamp != self._last[0]:
            _, words, gauss = generator.getstate()
            self._last = (stamp, _PYTHON_STATE.pack(*words, math.nan if gauss is None else gauss))
        return self._last[1]

    def set(self, state: bytes) -> None:
        *words, gauss = _PYTHON_STATE.unpack(state)
        self._generator.setstate((3, tuple(words), None if math.isnan(gauss) else gauss))


class _NumPy:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._is_legacy = isinstance(generator, np.random.RandomState)
        self._last: tuple[bytes | None, bytes] = (None, b"")
        self._bits: Any = None
        self._memory: Any = None

    def get(self) -> bytes:
        if (bits := self._generator._bit_generator) is not self._bits:
            self._bits, self._memory = bits, None
            if type(bits) is np.random.MT19937:  # its position comes after its words
                self._memory = _view(bits.ctypes.state_address + _MERSENNE_BYTES - _STAMP_BYTES, _STAMP_BYTES)
        is_mersenne = self._memory is not None
        stamp = self._memory.raw if is_mersenne else None
        if stamp is None or stamp != self._last[0]:
            state = self._generator.get_state(legacy=False) if self._is_legacy else bits.state
            key = state["state"].pop("key").astype("<u4").tobytes() if is_mersenne else b""
            text = json.dumps(state, default=np.ndarray.tolist)
            # A spare Gaussian is used up without a trace in the raw memory.
            self._last = (None if state.get("has_gauss") else stamp, text.encode() + b"\n" + key)
        return self._last[1]

    def set(self, state: bytes) -> None:
        text, _, key = state.partition(b"\n")
        fields = json.loads(text)
        if key:
            fields["state"]["key"] = np.frombuffer(key, "<u4")
        if self._is_legacy:
            self._generator.set_state(fields)
        else:
            self._generator.bit_generator.state = fields
        self._last = (None, b"")


class _Counter:
    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def get(self) -> bytes:
        value = getattr(self._owner, self._name, None)
        return str(value).encode() if type(value) is int else b""

    def set(self, state: bytes) -> None:
        if state:
            vars(self._owner)[self._name] = int(state)


_Source = _Torch | _Python | _NumPy | _Counter


class Generators:
    """Named sources of randomness."""

    def __init__(self, sources: dict[str, _Source]) -> None:
        self._sources = {name.encode(): source for name, source in sources.items()}
        self._states: list[bytes] = []
        self._captured = b""

    def __or__(self, other: "Generators") -> "Generators":
        return Generators({name.decode(): source for name, source in (self._sources | other._sources).items()})

    def capture(self) -> bytes:
        """Returns the very same object as the last time if nothing was drawn since."""
        states = [source.get() for source in self._sources.values()]
        if states != self._states:
            parts: list[bytes] = []
            for name, state in zip(self._sources, states, strict=True):
                parts += (_ENTRY.pack(len(name), len(state)), name, state)
            self._states, self._captured = states, b"".join(parts)
        return self._captured

    def restore(self, captured: bytes) -> list[str]:
        """Returns the names of the generators that were captured but are not here."""
        missing, at = [], 0
        while at < len(captured):
            name_size, state_size = _ENTRY.unpack_from(captured, at)
            start = at + _ENTRY.size + name_size
            name, at = captured[start - name_size : start], start + state_size
            if name in self._sources:
                self._sources[name].set(captured[start:at])
            else:
                missing.append(name.decode())
        return missing


def global_generators() -> Generators:
    python: Any = random.getstate
    numpy: Any = np.random.get_state
    return Generators(
        {"torch": _Torch(torch.default_generator), "python": _Python(python.__self__), "numpy": _NumPy(numpy.__self__)}
    )


def model_generators(module: Any, device: torch.device) -> Generators:
    owned = _owned(module, "model", ())
    sources: dict[str, _Source] = {name: source for name, source in owned if not isinstance(source, _Counter)}
    if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        sources[device.type] = _Torch(_Device(device))  # type: ignore[arg-type]
    return Generators(sources)


def data_generators(owner: object) -> Generators:
    """What a loader or a dataset keeps in its own attributes, and in those of its samplers and datasets."""
    return Generators(dict(_owned(owner, "data", _PARTS)))


def _owned(owner: object, path: str, parts: tuple[str, ...], depth: int = 6) -> Iterator[tuple[str, _Source]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        where = f"{path}.{name}"
        if isinstance(value, torch.Generator):
            yield f"{where}:torch", _Torch(value)
        elif type(value) is random.Random:
            yield f"{where}:python", _Python(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            yield f"{where}:{type(value).__name__}", _NumPy(value)
        elif name in _COUNTERS and type(value) is int:
            yield where, _Counter(owner, name)
        elif name in parts and depth:
            is_many = name == "datasets" and isinstance(value, list | tuple)
            for index, part in enumerate(value if is_many else [value]):
                yield from _owned(part, f"{where}.{index}" if is_many else where, parts, depth - 1)
