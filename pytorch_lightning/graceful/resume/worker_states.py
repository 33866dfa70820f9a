"""Knows each worker's random state as of the last batch that training has used.

Workers run ahead of training, and a stuck one cannot be asked. So after every batch that has changed its state, a
worker copies it into a small ring in shared memory, from which the main process picks the right entry at a stop.
"""

import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.worker import _IterableDatasetStopIteration, _ResumeIteration

from ..torch_internals.workers import INIT_FN, RESULT_QUEUE
from .randomness import data_generators, global_generators

_NUMBER = struct.Struct("<q")
_PASSES_AT, _LAST_TASK_AT, _ENTRIES_AT = 0, _NUMBER.size, 2 * _NUMBER.size
_HEADER = struct.Struct("<qqq")  # the entry's serial number (0: empty), its task, its size (-1: too large)
_SPARE_BYTES = 24_000  # the global generators, and some that a `worker_init_fn` may add
_BEYOND_ALL_TASKS = 2**62


class StateLost(Exception):
    """A worker's state cannot be told."""


@dataclass
class _Ring:
    """One worker's part of the memory: two counts, the entry for the start of the pass, and later entries."""

    memory: torch.Tensor
    slot_size: int

    def __post_init__(self) -> None:
        self._view = self.memory.numpy().data
        self._offsets = range(_ENTRIES_AT, len(self._view), self.slot_size)
        self._written = 0
        self._latest = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ring, (self.memory, self.slot_size)

    @property
    def passes(self) -> int:
        return int(_NUMBER.unpack_from(self._view, _PASSES_AT)[0])

    @property
    def last_task(self) -> int:
        return int(_NUMBER.unpack_from(self._view, _LAST_TASK_AT)[0]) if self.passes else -1

    def begin_pass(self, state: bytes) -> None:
        for offset in self._offsets[1:]:
            _NUMBER.pack_into(self._view, offset, 0)
        self._written = 0
        self._write(self._offsets[0], -1, state)
        _NUMBER.pack_into(self._view, _LAST_TASK_AT, -1)
        _NUMBER.pack_into(self._view, _PASSES_AT, self.passes + 1)

    def add(self, task: int, state: bytes) -> None:
        if state is not self._latest:
            self._write(self._offsets[1 + self._written % (len(self._offsets) - 1)], task, state)
        _NUMBER.pack_into(self._view, _LAST_TASK_AT, task)

    def _write(self, offset: int, task: int, state: bytes) -> None:
        fits = len(state) <= self.slot_size - _HEADER.size
        _HEADER.pack_into(self._view, offset, 0, task, len(state) if fits else -1)
        if fits:
            self._view[offset + _HEADER.size : offset + _HEADER.size + len(state)] = state
        self._written, self._latest = self._written + 1, state
        _NUMBER.pack_into(self._view, offset, self._written)  # last, so that a reader never takes half an entry

    def _entries(self) -> list[tuple[int, ...]]:
        entries = [(*_HEADER.unpack_from(self._view, offset), offset + _HEADER.size) for offset in self._offsets]
        return sorted(entry for entry in entries if entry[0])

    def before(self, task: int) -> bytes:
        entries = self._entries()
        earlier = [entry for entry in entries if entry[1] < task]
        serial, _, size, offset = earlier[-1]
        has_gap = task > 0 and len(earlier) < len(entries) and entries[len(earlier)][0] != serial + 1
        if size < 0 or has_gap:
            raise StateLost
        return bytes(self._view[offset : offset + size])


@dataclass
class _Recorder:
    """Runs in the worker, as its ``worker_init_fn``."""

    user_init: Callable[[int], None] | None
    results: Any
    ring: _Ring
    initial: bytes | None

    def __call__(self, worker_id: int) -> None:
        if self.user_init is not None:
            self.user_init(worker_id)
        info = get_worker_info()
        assert info is not None
        self._generators = global_generators() | data_generators(info.dataset)
        if self.initial is not None:
            self._generators.restore(self.initial)
        self.ring.begin_pass(self._generators.capture())
        self._put, self.results.put = self.results.put, self._record_and_put

    def _record_and_put(self, message: tuple[Any, Any]) -> None:
        task, data = message
        if isinstance(task, int):
            payload = data[0] if type(data) is tuple and data else data  # torchdata sends a tuple
            is_end = isinstance(payload, _IterableDatasetStopIteration)
            self.ring.add(_BEYOND_ALL_TASKS if is_end else task, self._generators.capture())
        elif isinstance(task, _ResumeIteration):
            self.ring.begin_pass(self._generators.capture())
        self._put(message)


class WorkerStates:
    """The main process's side, for one iterator. None stands for a worker that is as torch has seeded it."""

    def __init__(self, loader: Any, initial: list[bytes | None] | None) -> None:
        self._initial = initial or [None] * loader.num_workers
        self.passes = 1
        slot_size = _SPARE_BYTES + len(data_generators(loader.dataset).capture())
        # Besides the prefetched batches: the pass's start, the last used batch, and two that Lightning may hold.
        ring_size = _ENTRIES_AT + slot_size * (loader.prefetch_factor + 4)
        storage = torch.UntypedStorage._new_shared(ring_size * loader.num_workers, device="cpu")
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self._rings = [_Ring(part, slot_size) for part in memory.split(ring_size)]

    def equip(self, process: Any, worker_id: int) -> None:
        arguments = list(process._args)
        ring, initial = self._rings[worker_id], self._initial[worker_id]
        arguments[INIT_FN] = _Recorder(arguments[INIT_FN], arguments[RESULT_QUEUE], ring, initial)
        process._args = tuple(arguments)

    def before(self, task: int) -> list[bytes | None]:
        """The states once every task with a lower number was done."""
        pairs = zip(self._rings, self._initial, strict=True)
        return [ring.before(task) if ring.passes else initial for ring, initial in pairs]

    def after_pass(self, number: int, iterator: Any, timeout: float) -> list[bytes | None]:
        """The states that persistent workers take from one pass into the next, prefetched batches included."""
        if self.passes == number + 1:
            _wait_until(lambda: all(ring.passes == self.passes for ring in self._rings), timeout)
            return self.before(0)
        if self.passes != number:
            raise StateLost
        tasks = [(task, self._rings[info[0]]) for task, info in iterator._task_info.items()]
        _wait_until(lambda: all(ring.last_task >= task for task, ring in tasks), timeout)
        return self.before(_BEYOND_ALL_TASKS + 1)


def _wait_until(is_true: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not is_true():
        if time.monotonic() > deadline:
            raise StateLost
        time.sleep(0.002)


def worker_states_of(iterator: object) -> WorkerStates:
    states: WorkerStates | None = getattr(iterator, "_graceful_worker_states", None)
    if states is None:
        raise StateLost
    return states
