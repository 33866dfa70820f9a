"""The buffers, the modes, the weights and the gradients of a run's modules, just before a step."""

import ctypes
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import cast

import torch
from torch.nn import Module

from ...base.torch_internals.tensors import (
    flatten,
    from_bytes,
    has_plain_memory,
    own_buffers,
    own_parameters,
    versions_of,
)
from .copies import SMALL_BYTES, CannotPutBack, TensorTrace, UndoLog, have_same_bits, is_dense

_COPIED_BYTES = 2_000_000
_resolve = getattr(operator, "call", weakref.ref.__call__)  # from Python 3.11 on, and twice as quick
_mode = attrgetter("training")
_size = attrgetter("nbytes")
_gradient = attrgetter("grad")


@dataclass(frozen=True)
class _Buffer:
    module: "weakref.ref[Module]"
    key: str
    name: str
    shape: torch.Size


class ModuleLayout:
    """Which tensors some modules have. It is worked out once, so that each note runs at the speed of ``map``."""

    def __init__(self, modules: Mapping[str, Module], *, has_weights: bool) -> None:
        self.modules = [weakref.ref(module) for module in modules.values()]
        self._holders = [weakref.ref(module) for module in modules.values() if own_buffers(module)]
        self.buffers: list[_Buffer] = []
        self.groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        """The numbers of the buffers that are copied together."""
        self.traced: list[int] = []
        self._references: list[weakref.ref[torch.Tensor]] = []
        self._bytes_left = _COPIED_BYTES
        weights: dict[int, tuple[str, torch.Tensor]] = {}
        sampled = []
        for name, module in modules.items():
            for key, buffer in own_buffers(module).items():
                if buffer is not None:
                    self._add(_Buffer(weakref.ref(module), key, f"{name}.{key}", buffer.shape), buffer)
            if not has_weights:
                continue
            usable = (each for each in own_parameters(module) if not torch.nn.parameter.is_lazy(each))
            weights.update({id(each): (name, each) for each in usable if not each.is_inference()})
        for is_trained in (True, False):  # a teacher that follows by an average is frozen, and changed through `.data`
            kind = [each for _, each in weights.values() if each.requires_grad is is_trained]
            sampled += kind[:1]
        self.weight_names = [name for name, _ in weights.values()]
        self.weights = [weakref.ref(each) for _, each in weights.values()]
        self.sampled = [weakref.ref(each) for each in sampled]
        self._memory = [
            _Memory([cast("torch.Tensor", self._references[n]()) for n in group]) for group in self.groups.values()
        ]

    def _add(self, place: _Buffer, buffer: torch.Tensor) -> None:
        is_plain = is_dense(buffer) and not buffer.requires_grad
        if is_plain and buffer.nbytes <= min(SMALL_BYTES, self._bytes_left):
            self._bytes_left -= buffer.nbytes
            self.groups[buffer.device, buffer.dtype].append(len(self.buffers))
        else:
            self.traced.append(len(self.buffers))
        self.buffers.append(place)
        self._references.append(weakref.ref(buffer))

    def note(self) -> "ModuleNote | None":
        """None if the modules no longer fit."""
        try:
            holders = map(own_buffers, cast("Iterable[Module]", map(_resolve, self._holders)))
            buffers = [each for each in chain.from_iterable(map(dict.values, holders)) if each is not None]
            if len(buffers) != len(self.buffers) or not self._fits(buffers):
                return None
            modes = list(map(_mode, map(_resolve, self.modules)))
            versions = versions_of(map(_resolve, self.weights))
        except AttributeError:  # of None, in the place of something that was dropped
            return None
        pairs = zip(self._memory, self.groups.values(), strict=True)
        copies = [memory.copy(list(map(buffers.__getitem__, group))) for memory, group in pairs]
        traces = [TensorTrace(buffers[number]) for number in self.traced]
        samples = [TensorTrace(cast("torch.Tensor", each())) for each in self.sampled]
        return ModuleNote(self, modes, copies, traces, versions, samples)

    def _fits(self, buffers: list[torch.Tensor]) -> bool:
        if all(map(is_, buffers, map(_resolve, self._references))):
            return True
        # A module may assign a new tensor to a buffer in every step.
        groups = ((key, buffers[number]) for key, group in self.groups.items() for number in group)
        is_alike = all(key == (each.device, each.dtype) and not each.requires_grad for key, each in groups)
        return is_alike and all(each.shape == place.shape for each, place in zip(buffers, self.buffers, strict=True))


class _Memory:
    """Copies tensors of one kind into one piece. On the CPU it reads their bytes, as long as they stay in place."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._places = self._places_of(tensors) if all(map(has_plain_memory, tensors)) else None
        pairs = zip(*self._places, strict=True) if self._places else ()
        self._views = [(ctypes.c_char * size).from_address(address) for address, size in pairs]

    @staticmethod
    def _places_of(tensors: list[torch.Tensor]) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, tensors)), list(map(_size, tensors))

    def copy(self, tensors: list[torch.Tensor]) -> torch.Tensor | bytes:
        if self._places is not None and self._places == self._places_of(tensors):
            return b"".join(self._views)
        return flatten(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


@dataclass(slots=True)
class ModuleNote:
    layout: ModuleLayout
    modes: list[bool]
    copies: list[torch.Tensor | bytes]
    traces: list[TensorTrace]
    versions: list[int]
    samples: list[TensorTrace]

    def put_back(self, log: UndoLog) -> Iterator[str]:
        """Yields the names of what it cannot put back."""
        layout = self.layout
        for reference, mode in zip(layout.modules, self.modes, strict=True):
            if (module := reference()) is not None and module.training != mode:
                log.note(partial(setattr, module, "training", module.training))
                module.training = mode
        for ((_, dtype), group), copied in zip(layout.groups.items(), self.copies, strict=True):
            flat = from_bytes(copied, dtype) if isinstance(copied, bytes) else copied
            places = [layout.buffers[number] for number in group]
            sizes = [place.shape.numel() for place in places]
            if sum(sizes) != len(flat):  # one was resized in place
                yield places[0].name
                continue
            for place, numbers in zip(places, flat.split(sizes), strict=True):
                _replace_buffer(place, numbers.view(place.shape), log)
        for number, trace in zip(layout.traced, self.traces, strict=True):
            place = layout.buffers[number]
            try:
                _replace_buffer(place, cast("torch.Tensor", trace.put_back(None, log)), log)
            except CannotPutBack:
                yield place.name

    def changed_weights(self) -> str | None:
        """The name of the first module whose weights are no longer those of the note."""
        for name, reference, version in zip(self.layout.weight_names, self.layout.weights, self.versions, strict=True):
            if (weight := reference()) is None or versions_of([weight]) != [version]:
                return name
        for reference, sample in zip(self.layout.sampled, self.samples, strict=True):
            try:
                sample.put_back(None, UndoLog())
            except CannotPutBack:
                return self.layout.weight_names[[id(each()) for each in self.layout.weights].index(id(reference()))]
        return None


def _replace_buffer(place: _Buffer, numbers: torch.Tensor, log: UndoLog) -> None:
    if (module := place.module()) is None:
        return
    buffers = own_buffers(module)
    now = buffers.get(place.key)
    if now is not numbers and not (now is not None and is_dense(now) and have_same_bits(now, numbers)):
        log.note(partial(buffers.__setitem__, place.key, now))
        buffers[place.key] = numbers.clone()  # as a view, it would take the whole flat copy into the file


class GradientNote:
    """Gradients are too large to copy. This tells whether they are still as they were."""

    def __init__(self, layout: ModuleLayout) -> None:
        self._weights = layout.weights
        gradients = list(map(_gradient, map(_resolve, layout.weights)))
        present = [each for each in gradients if each is not None]
        self._addresses = list(map(id, gradients))
        self._versions = dict(zip(map(id, present), versions_of(present), strict=True))

    def put_back(self, log: UndoLog, *, may_be_cleared: bool) -> bool:
        """Removes the gradients that are not the noted ones. Returns whether nothing that counts is lost by that.

        With ``may_be_cleared``, a gradient that was dropped does not count, since the same code will drop it again.
        """
        is_whole = True
        for reference, address in zip(self._weights, self._addresses, strict=True):
            if (weight := reference()) is None:
                continue
            gradient, version = weight.grad, self._versions.get(address)
            now = versions_of([gradient])[0] if gradient is not None and id(gradient) == address else None
            if version is not None and now == version:
                continue
            if version is not None and (not may_be_cleared or (now is not None and now > version)):
                is_whole = False
            if gradient is not None:
                log.note(partial(setattr, weight, "grad", gradient))
                weight.grad = None
        return is_whole
