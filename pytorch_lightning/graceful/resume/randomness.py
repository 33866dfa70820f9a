"""Finds the random generators of a process, a model or a loader, and captures them together."""

import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .random_sources import CounterSource, DeviceGenerator, NumPySource, PythonSource, Source, TorchSource

_ENTRY = struct.Struct("<HI")
# Attributes through which loaders, samplers and datasets wrap each other, and those that they derive an order from.
_PARTS = ("batch_sampler", "sampler", "dataset", "datasets")
_COUNTERS = ("seed", "_seed", "epoch", "_epoch", "current_epoch")


class Generators:
    """Named sources of randomness."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = {name.encode(): source for name, source in sources.items()}
        self._stamps: list[object] = [None] * len(sources)
        self._entries = [b""] * len(sources)
        self._captured = b""

    def __or__(self, other: "Generators") -> "Generators":
        return Generators({name.decode(): source for name, source in (self._sources | other._sources).items()})

    def capture(self) -> bytes:
        """Returns the very same object as the last time if nothing was drawn since."""
        stamps = [source.stamp() for source in self._sources.values()]
        if stamps != self._stamps:
            for number, (name, source) in enumerate(self._sources.items()):
                if stamps[number] != self._stamps[number]:
                    state = source.get()
                    self._entries[number] = _ENTRY.pack(len(name), len(state)) + name + state
            self._stamps, self._captured = stamps, b"".join(self._entries)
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
        {
            "torch": TorchSource(torch.default_generator),
            "python": PythonSource(python.__self__),
            "numpy": NumPySource(numpy.__self__),
        }
    )


def model_generators(module: Any, device: torch.device) -> Generators:
    owned = _owned(module, "model", ())
    sources: dict[str, Source] = {name: source for name, source in owned if not isinstance(source, CounterSource)}
    if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        sources[device.type] = TorchSource(DeviceGenerator(device))
    return Generators(sources)


def data_generators(owner: object) -> Generators:
    """What a loader or a dataset keeps in its own attributes, and in those of its samplers and datasets."""
    return Generators(dict(_owned(owner, "data", _PARTS)))


def _owned(owner: object, path: str, parts: tuple[str, ...], depth: int = 6) -> Iterator[tuple[str, Source]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        where = f"{path}.{name}"
        if isinstance(value, torch.Generator):
            yield f"{where}:torch", TorchSource(value)
        elif type(value) is random.Random:
            yield f"{where}:python", PythonSource(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            yield f"{where}:{type(value).__name__}", NumPySource(value)
        elif name in _COUNTERS and type(value) is int:
            yield where, CounterSource(owner, name)
        elif name in parts and depth:
            is_many = name == "datasets" and isinstance(value, list | tuple)
            for index, part in enumerate(value if is_many else [value]):
                yield from _owned(part, f"{where}.{index}" if is_many else where, parts, depth - 1)
