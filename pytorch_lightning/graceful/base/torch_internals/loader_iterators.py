"""What an exact resume has to know of a DataLoader's iterator, torch's or torchdata's."""

import queue
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.queues import Queue
from typing import cast

from torch.utils.data import DataLoader
from torch.utils.data._utils.worker import _IterableDatasetStopIteration, _ResumeIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..clock import monotonic

LoaderIterator = _MultiProcessingDataLoaderIter
Message = tuple[object, object]
"""From a worker: the number of a task, or the answer to a new pass; and the data."""


def is_plain_loader(loader: object) -> bool:
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__


def is_torchdata(loader: object) -> bool:
    return isinstance(loader, DataLoader) and hasattr(loader, "next_iter_state")


def worker_count(loader: object) -> int:
    """Of the workers that we can follow."""
    is_known = isinstance(loader, DataLoader) and (is_plain_loader(loader) or is_torchdata(loader))
    return cast("DataLoader[object]", loader).num_workers if is_known else 0


def has_persistent_workers(loader: object) -> bool:
    return bool(worker_count(loader) and getattr(loader, "persistent_workers", False))


def outlives_loaded_state(loader: object) -> bool:
    """Asked while the loader builds an iterator: whether that gets a loaded state, and serves further passes too."""
    return has_persistent_workers(loader) and vars(loader).get("next_iter_state") is not None


def persistent_iterator(loader: object) -> LoaderIterator | None:
    iterator = vars(loader).get("_iterator") if has_persistent_workers(loader) else None
    return None if isinstance(iterator, _EndedIterator) else iterator


def drop_iterator(loader: object) -> None:
    if is_plain_loader(loader) or is_torchdata(loader):
        vars(loader)["_iterator"] = None


def build_iterator(loader: object) -> None:
    """torchdata hands a dataset its state only as it builds an iterator. The next ``iter`` begins anew."""
    vars(loader)["_iterator"] = cast("DataLoader[object]", loader)._get_iterator()


def hold_place(loader: object, state: object) -> None:
    """Without an iterator, torchdata would start a pass, and draw random numbers, once it is asked for its state."""
    vars(loader)["_iterator"] = _EndedIterator(state)


class _EndedIterator:
    def __init__(self, state: object) -> None:
        self._state = state

    def state_dict(self) -> object:
        return self._state

    def _reset(self, loader: object) -> None:
        build_iterator(loader)


def describes(loader: object, iterator: object) -> bool:
    """Whether the loader's own state is that of this iterator, and not of one that a hook has made since."""
    return not is_torchdata(loader) or vars(loader)["_iterator"] is iterator


def is_replayed_by_torchdata(iterator: object) -> bool:
    snapshots = getattr(iterator, "_snapshot", {}).get("_worker_snapshots", {}).values()
    return any(
        state["fetcher_state"] is not None
        and state["fetcher_state"]["dataset_iter_state"] is None
        and state["dataset_state"] is None
        for state in snapshots
        if state is not None
    )


def base_seed(iterator: LoaderIterator) -> int:
    return int(iterator._base_seed)


def set_base_seed(iterator: LoaderIterator, seed: int) -> None:
    iterator._base_seed = seed


def workers_of(iterator: LoaderIterator) -> int:
    return int(iterator._num_workers)


def started_workers(iterator: LoaderIterator) -> int:
    return len(iterator._workers)


def result_queue(iterator: LoaderIterator) -> "Queue[Message]":
    return cast("Queue[Message]", iterator._worker_result_queue)


def tasks_taken(iterator: LoaderIterator) -> int:
    return int(iterator._rcvd_idx)


def watch_indices(
    iterator: LoaderIterator, skip: int, see: Callable[[object], None], may_skip: Callable[[], bool]
) -> None:
    """The first ``skip`` batches are left out, without loading them, if ``may_skip`` says so once it has seen one."""
    vars(iterator)["_next_index"] = _Indices(weakref.proxy(iterator), skip, see, may_skip).draw


def skip_now(iterator: LoaderIterator) -> None:
    vars(iterator)["_next_index"].__self__.skip_ahead()


@dataclass
class _Indices:
    iterator: LoaderIterator
    skip: int
    see: Callable[[object], None]
    may_skip: Callable[[], bool]
    drawn: list[object] = field(default_factory=list)

    def draw(self) -> object:
        if self.skip:
            self.skip_ahead()
        if self.drawn:
            return self.drawn.pop()
        # Looked up each time, since a new pass gives a persistent iterator a new one.
        self.see(indices := next(self.iterator._sampler_iter))
        return indices

    def skip_ahead(self) -> None:
        skip, self.skip, workers = self.skip, 0, self.iterator._num_workers
        if not skip:
            return
        with suppress(StopIteration):
            first = self.draw()
            if not self.may_skip():
                self.drawn.append(first)
                return
            for _ in range(workers and skip % workers):  # each batch must go to the worker that it would have gone to
                next(self.iterator._worker_queue_idx_cycle)
            for _ in range(skip - 1):
                self.draw()


def is_new_pass(task: object) -> bool:
    return isinstance(task, _ResumeIteration)


def is_end_of_data(data: object) -> bool:
    payload = data[0] if type(data) is tuple and data else data  # torchdata sends a tuple
    return isinstance(payload, _IterableDatasetStopIteration)


class Inbox:
    """Shows ``read`` the first part of each message from the workers, as the iterator receives it."""

    def __init__(self, iterator: LoaderIterator, read: Callable[[object], None]) -> None:
        self._iterator, self._read = weakref.ref(iterator), read
        self._early: deque[Message] = deque()
        vars(iterator)["_get_data"] = self._get_data

    def _get_data(self) -> Message:
        if self._early:
            return self._early.popleft()
        iterator = cast(LoaderIterator, self._iterator())
        message: Message = type(iterator)._get_data(iterator)
        self._read(message[0])
        return message

    def read_ahead(self, is_enough: Callable[[], bool], timeout: float) -> bool:
        """The iterator gets these messages later, as if they had stayed in the queue."""
        deadline, iterator = monotonic() + timeout, self._iterator()
        with suppress(queue.Empty, OSError, EOFError):
            while iterator is not None and not is_enough():
                self._early.append(iterator._data_queue.get(timeout=max(0, deadline - monotonic())))
                self._read(self._early[-1][0])
        return is_enough()

    def unanswered(self) -> Iterator[tuple[int, int]]:
        """Each task that a worker will still answer, with that worker."""
        iterator = self._iterator()
        tasks: Mapping[int, tuple[int, ...]] = {} if iterator is None else iterator._task_info
        return ((task, info[0]) for task, info in tasks.items())
