"""Knows each worker's state as of the last batch that training has used.

Workers run ahead of training, and a stuck one cannot be asked. So what a batch has changed travels with that batch,
attached to the number of its task, which torch hands through untouched.
"""

import logging
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from types import SimpleNamespace
from typing import NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ...base.log import swallowing
from ...base.torch_internals import loader_iterators
from ...base.torch_internals.loader_iterators import Inbox, LoaderIterator, Message
from ...base.torch_internals.workers import wrap_worker_init
from ..changes import Change, Changes, Kind, Path
from ..objects.baseline import Baseline
from ..objects.recording import DATA_LIMITS
from ..objects.restoring import Restorer
from ..objects.tracker import ObjectTracker, global_changes
from ..objects.walk import Scope
from .own_states import OwnStates

_QUICK_SCAN = 0.003
_END_OF_DATA = sys.maxsize
_LIGHT = (Kind.GLOBAL, Kind.GENERATOR, Kind.NUMBER)
# Lightning prefetches one batch, and a stop can fall between two loaders' parts of the next.
MOST_AHEAD = 2


class StateLost(Exception):
    """A worker's state cannot be told."""


class _News(NamedTuple):
    worker: int
    is_end: bool
    changes: dict[Path, Change | None]
    notes: list[str]
    complaints: list[str]


class _Task(int):
    """An ``int`` that can carry attributes."""


@contextmanager
def logged_warnings(found: list[str]) -> Iterator[None]:
    """Libraries say in their log that a loaded state is incomplete, and their loggers need not pass it on."""
    make = logging.getLogRecordFactory()

    def make_and_note(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if record.levelno >= logging.WARNING:
            found.append(str(record.msg))
        return record

    logging.setLogRecordFactory(make_and_note)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)


@dataclass
class _Recorder:
    """Runs in the worker, as its ``worker_init_fn``."""

    user_init: Callable[[int], None] | None
    results: "Queue[Message]"
    setup: "WorkerSetup"
    initial: Changes | None

    def __call__(self, worker: int) -> None:
        if self.user_init is not None:
            self.user_init(worker)
        info = get_worker_info()
        assert info is not None
        self._worker, self._is_stream = worker, isinstance(info.dataset, IterableDataset)
        roots = {"data": SimpleNamespace(dataset=info.dataset, collate_fn=self.setup.collate_fn)}
        self._tracker = ObjectTracker(
            lambda: roots, lambda: replace(self.setup.scope(), is_in_worker=True), self.setup.baseline
        )
        if self.setup.baseline is None:
            self._tracker.take_baseline()
        self._restorer = Restorer(self._tracker)
        self._sent: Changes = {}
        self._notes: list[str] = []
        self._complaints: list[str] = []
        self._listening = logged_warnings(self._complaints)
        if self.setup.reports_warnings:
            self._listening.__enter__()
        if self.initial is not None:
            self._restorer.restore(self.initial, self._notes)
        self._own_states = OwnStates(self._tracker)
        if self.setup.outlives_own_state:
            self._own_states.remember()
        self._scan(is_between_passes=True)
        self._put = self.results.put
        vars(self.results)["put"] = self._put_with_news

    def _scan(self, is_between_passes: bool) -> None:
        began = time.thread_time()
        changes = self._tracker.changes(DATA_LIMITS)
        heavy = {path: change for path, change in changes.items() if change.kind not in _LIGHT}
        if is_between_passes:
            self._heavy, self._batches = heavy, 0
        for path, change in heavy.items():
            if self._is_stream or change.kind not in (Kind.SINGLE, Kind.VALUE):
                self._heavy[path] = change
            elif change.state != self._heavy.get(path, Change(Kind.NOTE)).state:  # too much to send with every batch
                self._heavy[path] = Change(Kind.NOTE, reason="changes in a worker")
        # Scanning again finds generators that were made since. It gets 2% of the worker's CPU time.
        took = time.thread_time() - began
        self._scan_again_at, self._early_scans = began + 50 * took, (1, 2, 4, 8) if took < _QUICK_SCAN else (1, 2)

    def _put_with_news(self, message: Message) -> None:
        task, data = message
        is_end = loader_iterators.is_end_of_data(data)
        if isinstance(task, int) or loader_iterators.is_new_pass(task):
            self._batches += 1
            with swallowing("tell a worker's state"):  # the main process then misses the news, and says so
                if is_end or not isinstance(task, int):
                    self._own_states.clear_untouched_traces()
                    self._scan(is_between_passes=True)
                elif self._batches in self._early_scans or time.thread_time() > self._scan_again_at:
                    self._scan(is_between_passes=False)
                self._notes += self._restorer.late_notes()
                task = _Task(task) if isinstance(task, int) else task
                vars(task)["news"] = _News(self._worker, is_end, self._changes(), self._notes[:], self._complaints[:1])
                self._notes.clear()
        elif self.setup.outlives_own_state:  # torchdata's worker has started, and has loaded its state
            self._own_states.note_traces(())
        self._put((task, data))

    def _changes(self) -> dict[Path, Change | None]:
        before, self._sent = self._sent, self._heavy | global_changes() | self._tracker.quick_changes()
        changed = {path: change for path, change in self._sent.items() if before.get(path) != change}
        return {**dict.fromkeys(before.keys() - self._sent.keys()), **changed}


class WorkerSetup(NamedTuple):
    workers: int
    collate_fn: object
    scope: Callable[[], Scope]
    baseline: Baseline | None
    """None for the state in which each worker begins."""
    reports_warnings: bool
    outlives_own_state: bool
    """Whether the workers are given a saved state of the dataset's own, and then go on to further passes."""


class _Log:
    """Of one worker. None stands for one that is as torch has seeded it."""

    def __init__(self, initial: Changes | None) -> None:
        self.at_start = self.settled = initial
        self.recent: deque[tuple[int, Changes]] = deque()
        self.latest: Changes = {}
        self.passes, self.last_task = 1, -1

    def add(self, task: int | None, news: _News, taken: int) -> None:
        merged = self.latest | news.changes
        self.latest = {path: change for path, change in merged.items() if change is not None}
        if task is None:
            self.at_start = self.settled = self.latest
            self.recent.clear()
            self.passes, self.last_task = self.passes + 1, -1
            return
        self.last_task = _END_OF_DATA if news.is_end else task
        self.recent.append((self.last_task, self.latest))
        while self.recent and self.recent[0][0] < taken - MOST_AHEAD - 1:
            self.settled = self.recent.popleft()[1]

    def before(self, task: int) -> Changes | None:
        return next((state for number, state in reversed(self.recent) if number < task), self.settled)


class WorkerStates:
    """The main process's side, for one iterator."""

    def __init__(self, iterator: LoaderIterator, setup: WorkerSetup, initial: list[Changes | None] | None) -> None:
        self._setup, self._iterator = setup, weakref.proxy(iterator)
        self._logs = [_Log(state) for state in initial or [None] * setup.workers]
        self._inbox = Inbox(iterator, self._read)
        self._is_lost = False
        self._remembered = 0
        self.passes = 1
        self.notes: list[str] = []
        self.complaints: list[str] = []
        vars(iterator)["_graceful_worker_states"] = self

    def equip(self, process: BaseProcess) -> None:
        initial = self._logs[loader_iterators.started_workers(self._iterator)].at_start
        results = loader_iterators.result_queue(self._iterator)
        wrap_worker_init(process, lambda user_init: _Recorder(user_init, results, self._setup, initial))

    def _read(self, task: object) -> None:
        news: _News | None = getattr(task, "__dict__", {}).pop("news", None)
        if news is None:
            self._is_lost |= isinstance(task, int)
            return
        taken = loader_iterators.tasks_taken(self._iterator) - self._remembered
        self._logs[news.worker].add(int(task) if isinstance(task, int) else None, news, taken)
        self.notes += news.notes
        self.complaints = self.complaints or news.complaints

    def remember(self, batches: int) -> None:
        """Keep the states from before so many more of the latest batches."""
        self._remembered = batches

    def at_start(self) -> list[Changes | None]:
        return self._checked([log.at_start for log in self._logs])

    def before(self, task: int) -> list[Changes | None]:
        """The states once every task with a lower number was done."""
        return self._checked([log.before(task) for log in self._logs])

    def after_pass(self, number: int, timeout: float) -> list[Changes | None]:
        """The states that persistent workers take from one pass into the next, prefetched batches included."""
        if self.passes == number + 1:
            if self._inbox.read_ahead(lambda: all(log.passes == self.passes for log in self._logs), timeout):
                return self.at_start()
        elif self.passes == number:
            tasks = [(task, self._logs[worker]) for task, worker in self._inbox.unanswered()]
            if self._inbox.read_ahead(lambda: all(log.last_task >= task for task, log in tasks), timeout):
                return self.before(_END_OF_DATA + 1)
        raise StateLost

    def _checked(self, states: list[Changes | None]) -> list[Changes | None]:
        if self._is_lost:
            raise StateLost
        return states


def worker_states_of(iterator: object) -> WorkerStates | None:
    states: WorkerStates | None = getattr(iterator, "_graceful_worker_states", None)
    return states
