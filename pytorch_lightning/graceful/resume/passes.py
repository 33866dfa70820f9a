"""One pass over one training or validation loader: where it stands, and how to get there again.

Every pass is rebuilt from the random state that it began with, which gives it the same order. How it gets to its
place depends on the loader: by skipping indices, by the loader's own state, or by replaying the batches.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from .kinds import is_replayed_by_torchdata, kind_of, persistent_iterator, worker_count
from .randomness import Generators
from .stored import State, fingerprint, is_plain
from .worker_states import StateLost, WorkerStates, worker_states_of

# Lightning prefetches one batch, and a stop can fall between two loaders' parts of the next.
_MOST_AHEAD = 2
WORKERS_LOST = "the random state of a loader's workers could not be saved"


class _Indices:
    """``draw`` replaces an iterator's ``_next_index``, to skip ahead without loading and to notice another order."""

    def __init__(self, iterator: Any, skip: int, check_at: int) -> None:
        self._iterator = weakref.proxy(iterator)
        self._skip = skip
        self._check_at = check_at
        self.drawn = 0
        self.last: object = None
        self.checked: int | None = None

    def draw(self) -> object:
        if self._skip:
            self.skip_ahead()
        # Looked up each time, since a hook that iterates a persistent loader gives its iterator a new one.
        self.last = next(self._iterator._sampler_iter)
        self.drawn += 1
        if self.drawn == self._check_at:
            self.checked = fingerprint(self.last)
        return self.last

    def skip_ahead(self) -> None:
        skip, self._skip = self._skip, 0
        if self._iterator._num_workers:  # each batch must still go to the worker that it would have gone to
            for _ in range(skip % self._iterator._num_workers):
                next(self._iterator._worker_queue_idx_cycle)
        with suppress(StopIteration):
            for _ in range(skip):
                self.draw()


class Pass(Iterator[Any]):
    def __init__(self, loader: Any, generators: Generators, may_run_ahead: bool) -> None:
        self.loader = loader
        self.kind = kind_of(loader)
        self.iterator: Any = None
        self.served = 0
        self._generators = generators
        self._in_process = not worker_count(loader)
        self._marks_each_batch = self._in_process and (
            self.kind == "replayed" or (self.kind == "indexed" and may_run_ahead)
        )
        keeps_batches = self.kind == "replayed" or (self.kind == "stateful" and may_run_ahead)
        self._marks: deque[bytes] = deque(maxlen=_MOST_AHEAD)
        self._recent: deque[Any] = deque(maxlen=(_MOST_AHEAD if may_run_ahead else 1) if keeps_batches else 0)
        self._held: deque[Any] = deque()
        self._fetched = 0
        self._only_counts = False
        self._origin = b""
        self._first_fetch: bytes | None = None
        self._reuses_workers = False
        self._indices: _Indices | None = None
        self._saved: State = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset can refer to the Trainer, which is then pickled for spawned workers. Lightning drops iterators too.
        return type(None), ()

    def open(self, workers: State | None = None) -> None:
        """``workers`` describes persistent workers that this pass would have found running, had there been no stop."""
        self._origin = self._generators.capture()
        self._saved = workers or self._saved
        running = persistent_iterator(self.loader)
        self._reuses_workers = running is not None or self._saved.get("reuses_workers", False)
        if running is not None:
            self._take_indices(running)
        self.iterator = iter(self.loader)

    def reopen_finished(self, own_state: State, workers: State | None) -> None:
        """torchdata hands a dataset its state only as it builds an iterator. The next ``iter`` begins anew."""
        self._saved = workers or {}
        self.loader.load_state_dict(own_state)
        self.loader._iterator = self.loader._get_iterator()

    def adopt(self, iterator: Any) -> None:
        """Called with the loader's new iterator, before that starts any worker."""
        if self._saved.get("base_seed") is not None:
            iterator._base_seed = self._saved["base_seed"]
        if self._reuses_workers:  # reused workers need no new seed, so the one just drawn must not count
            self._generators.restore(self._origin)
        self._take_indices(iterator)
        if not self._in_process:
            iterator._graceful_worker_states = WorkerStates(self.loader, self._saved.get("workers"))

    def _take_indices(self, iterator: Any) -> None:
        if self.kind == "indexed":
            skip = self._saved.get("fetched", 0) - self._saved.get("ahead", 0)
            self._indices = _Indices(iterator, skip, self._saved.get("drawn", 0))
            iterator._next_index = self._indices.draw

    def __next__(self) -> Any:
        if self._only_counts:
            batch = next(self.iterator)
            self._fetched += 1
        elif self._held:
            batch = self._held.popleft()
        else:
            batch = self._fetch()
            self._only_counts = not (self._marks_each_batch or self._recent.maxlen)
        self.served += 1
        return batch

    def _fetch(self) -> Any:
        mark = None
        if self._in_process and (self._marks_each_batch or not self._fetched):
            mark = self._generators.capture()
        batch = next(self.iterator)
        if mark is not None:
            self._marks.append(mark)
            self._first_fetch = self._first_fetch or mark  # samplers draw their order only now
        if self._recent.maxlen:
            self._recent.append(copy(batch) if type(batch) in (dict, list) else batch)
        self._fetched += 1
        return batch

    def save(self, unused: int, notes: list[str]) -> State:
        """``unused`` counts the batches that were served but not trained on."""
        ahead = unused + len(self._held)
        if ahead > self._fetched:
            notes.append("the stop fell where one of several loaders started over, so one of its batches is left out")
            ahead = self._fetched
        saved: State = {
            "origin": self._origin,
            "first_fetch": self._first_fetch,
            "marks": list(self._marks) if self._marks_each_batch else [],
            "fetched": self._fetched,
            "ahead": ahead,
            "reuses_workers": self._reuses_workers,
        }
        if self._indices is not None:
            saved |= {"drawn": self._indices.drawn, "check": fingerprint(self._indices.last)}
        elif self.kind == "replayed" and self._recent:
            saved["check"] = fingerprint(self._recent[-1])
        elif self.kind == "stateful":
            held = list(self._recent)[-ahead:] if ahead else []
            if not is_plain(held):
                notes.append("a prefetched batch holds objects that a checkpoint cannot, so it is left out")
            saved |= {"own_state": self.loader.state_dict(), "held": held if is_plain(held) else []}
        if not self._in_process:
            saved |= self._save_workers(ahead, notes)
        return saved

    def _save_workers(self, ahead: int, notes: list[str]) -> State:
        if not getattr(self.loader, "in_order", True):
            notes.append("a loader has in_order=False")
        # A replay makes the workers go through the whole pass again, as torchdata does where the data has no state.
        is_replayed = self.kind == "replayed" or is_replayed_by_torchdata(self.iterator)
        task = 0 if is_replayed else self.iterator._rcvd_idx - (ahead if self.kind == "indexed" else 0)
        try:
            return {"base_seed": self.iterator._base_seed, "workers": worker_states_of(self.iterator).before(task)}
        except StateLost:
            notes.append(WORKERS_LOST)
            return {}

    def restore(self, saved: State, notes: list[str], watch: Callable[[range], Iterable[int]]) -> None:
        """``watch`` gets to see the batches of a replay go by."""
        self._saved = saved
        self._first_fetch = saved["first_fetch"]
        self._generators.restore(saved["origin"])
        if "own_state" in saved:
            self.loader.load_state_dict(saved["own_state"])
            self.open()
            self._fetched = saved["fetched"]
            self._held.extend(saved["held"])
            self._recent.extend(saved["held"])
            return
        self.open()
        if self._first_fetch is not None:
            self._generators.restore(self._first_fetch)
        if self._indices is not None:
            self._fetched = saved["fetched"] - saved["ahead"]
            self._indices.skip_ahead()
        numbers = range(self._fetched, saved["fetched"])
        try:
            self._fetch_again(numbers if self._indices is not None else watch(numbers), saved)
        except StopIteration:
            notes.append("a loader ended before the place where the run was stopped")
        else:
            self._verify(saved, notes)

    def _fetch_again(self, numbers: Iterable[int], saved: State) -> None:
        for number in numbers:
            from_end = saved["fetched"] - number
            if from_end <= len(saved["marks"]):
                self._generators.restore(saved["marks"][-from_end])
            batch = self._fetch()
            if from_end <= saved["ahead"]:
                self._held.append(batch)

    def _verify(self, saved: State, notes: list[str]) -> None:
        if "check" not in saved:
            return
        if self._indices is not None:
            if self._indices.checked not in (None, saved["check"]):
                notes.append("a sampler gave another order; it may keep state, or draw while the model trains")
        elif not self._recent or fingerprint(self._recent[-1]) != saved["check"]:
            notes.append("an iterable gave other batches when it was replayed")
