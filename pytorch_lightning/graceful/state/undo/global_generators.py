"""The state of the process's own random generators, taken in a few microseconds."""

import random
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from .. import generators
from ..values import dumps
from .copies import UndoLog

NumpyState = dict[str, object]


@dataclass(slots=True)
class GeneratorNote:
    device: torch.device
    python: tuple[object, ...]
    numpy: NumpyState
    cpu: torch.Tensor
    accelerator: torch.Tensor | None

    def put_back(self, log: UndoLog) -> None:
        now = generators.global_states(self.device)
        log.note(lambda: generators.set_global_states(now, self.device))
        random.setstate(self.python)
        generators.set_global_states({"numpy": dumps(self.numpy)})
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None:
            generators.set_global_states({self.device.type: self.accelerator.numpy().tobytes()}, self.device)


class GlobalGenerators:
    """NumPy takes 50 µs to give its state, so it is asked only in a run that draws from it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read_accelerator = getattr(getattr(torch, device.type, None), "get_rng_state", None)
        self._numpy = cast("NumpyState", np.random.get_state(legacy=False))
        self._twister = generators.twister_bytes()

    def note(self) -> GeneratorNote:
        twister = generators.twister_bytes()
        # A normal draw leaves a second number behind, and taking that one does not move the twister.
        if twister is None or twister != self._twister or self._numpy["has_gauss"]:
            self._numpy, self._twister = cast("NumpyState", np.random.get_state(legacy=False)), twister
        accelerator = None if self._read_accelerator is None else self._read_accelerator(self._device)
        return GeneratorNote(self._device, random.getstate(), self._numpy, torch.get_rng_state(), accelerator)
