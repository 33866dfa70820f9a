"""The state of each kind of random generator, as a plain value that is quick to compare."""

import ctypes
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast, get_args

import numpy as np
import torch

from .values import dumps, loads

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
_GENERATORS = get_args(Generator)
GeneratorState = tuple[str, object]
"""The kind of generator, and its state."""
Globals = dict[str, object]
_TWISTER_BYTES = 624 * 4 + 4
_last_numpy_state: dict[bytes, bytes] = {}
HOST_GENERATORS = ("torch", "python", "numpy")


def is_generator(value: object) -> bool:
    return issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)


def kind_of(generator: object) -> str | None:
    if isinstance(generator, torch.Generator):
        return f"torch:{generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy:{type(generator.bit_generator).__name__}"
    if isinstance(generator, np.random.RandomState):
        return "RandomState"
    return "python" if is_generator(generator) else None


def state_of(generator: object) -> GeneratorState:
    kind = str(kind_of(generator))
    if isinstance(generator, torch.Generator):
        return kind, generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        # The default kind's state has no arrays, so Python's own pickler serves, which is ten times as fast.
        return kind, pickle.dumps(bits.state, 4) if type(bits) is np.random.PCG64 else dumps(bits.state)
    if isinstance(generator, np.random.RandomState):
        return kind, dumps(generator.get_state(legacy=False))
    return kind, random.Random.getstate(cast("random.Random", generator))


def make(kind: str) -> Generator:
    family, _, detail = kind.partition(":")
    if family == "torch":
        return torch.Generator(detail)
    if family == "numpy":
        bits = getattr(np.random, detail)
        assert issubclass(bits, np.random.BitGenerator)
        return np.random.Generator(bits(0))
    return np.random.RandomState(0) if family == "RandomState" else random.Random(0)


def set_state(generator: object, state: object) -> None:
    if isinstance(generator, torch.Generator):
        if generator.device.type == "cpu" or state_of(generator)[1] != state:
            generator.set_state(_as_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _as_fields(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_as_fields(state))
    else:
        random.Random.setstate(cast("random.Random", generator), cast("tuple[object, ...]", state))


def global_states(device: torch.device | None = None) -> Globals:
    """Python's, NumPy's and torch's, and that of an accelerator if one is given."""
    states: Globals = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "python": random.getstate(),
        "numpy": _numpys_state(),
    }
    if device is not None and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        states[device.type] = getattr(torch, device.type).get_rng_state(device).numpy().tobytes()
    return states


def twister_bytes() -> bytes | None:
    """The memory of NumPy's global generator, which is read a hundred times as fast as its state."""
    bits = np.random.get_bit_generator() if hasattr(np.random, "get_bit_generator") else None
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is np.random.MT19937 else None


def _numpys_state() -> bytes:
    memory = twister_bytes()
    if memory is not None and (known := _last_numpy_state.get(memory)) is not None:
        return known
    state = np.random.get_state(legacy=False)
    data = dumps(state)
    _last_numpy_state.clear()
    if memory is not None and not state["has_gauss"]:  # drawing a spare Gaussian leaves the memory as it is
        _last_numpy_state[memory] = data
    return data


def set_global_states(states: Globals, device: torch.device | None = None) -> list[str]:
    """Returns the kinds of accelerator whose state has no use here."""
    if "torch" in states:
        torch.set_rng_state(_as_tensor(states["torch"]))
    if "python" in states:
        random.setstate(cast("tuple[object, ...]", states["python"]))
    if "numpy" in states:
        _last_numpy_state.clear()  # the same memory may now come with a normal draw's second number
        np.random.set_state(_as_fields(states["numpy"]))
    others = states.keys() - HOST_GENERATORS
    if device is not None and device.type in others:
        others.remove(device.type)
        accelerator = getattr(torch, device.type)
        # Setting CUDA's state reseeds cuDNN's dropout, even if it is the same state.
        if accelerator.get_rng_state(device).numpy().tobytes() != states[device.type]:
            accelerator.set_rng_state(_as_tensor(states[device.type]), device)
    return sorted(others)


@contextmanager
def undisturbed(device: torch.device | None = None) -> Iterator[None]:
    """Takes back what the block draws from the global generators."""
    states = global_states(device)
    try:
        yield
    finally:
        set_global_states(states, device)


def _as_tensor(state: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(cast("bytes", state)), dtype=torch.uint8)


def _as_fields(state: object) -> dict[str, object]:
    return cast("dict[str, object]", loads(cast("bytes", state)))
