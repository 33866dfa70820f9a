"""Stops the DataLoader workers of an interrupted run within one deadline."""

import signal
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.combined_loader import CombinedLoader, _shutdown_workers_and_reset_iterator

# as long as PyTorch waits for a single worker
_EXIT_SECONDS = 5.0
# only used up if the kernel can't end a killed worker, or if that worker held one of the iterator's locks
_KILL_SECONDS = 1.0


def _stop_workers(trainer: "pl.Trainer") -> None:
    """Shuts down the workers of all loaders at once, and kills those that are still there at the deadline."""
    loaders = _active_loaders(trainer)
    iterators = _worker_iterators(loaders)
    if not iterators:
        return
    workers = [worker for iterator in iterators for worker in iterator._workers]
    # PyTorch waits for one worker after the other, and takes locks without a timeout
    threads = [threading.Thread(target=_shut_down, args=(iterator,), daemon=True) for iterator in iterators]
    with _expect_worker_deaths():
        try:
            for thread in threads:
                thread.start()
            _join_all(threads, _EXIT_SECONDS)
        finally:
            for worker in workers:
                worker.kill()
            _join_all([*filter(threading.Thread.is_alive, threads), *workers], _KILL_SECONDS)
    for loader in loaders:
        for iterable in loader.flattened:
            _shutdown_workers_and_reset_iterator(iterable)  # persistent workers get started anew on the next use


def _active_loaders(trainer: "pl.Trainer") -> list[CombinedLoader]:
    if trainer.state.fn == TrainerFn.FITTING:
        loaders = [trainer.fit_loop._combined_loader, trainer.fit_loop.epoch_loop.val_loop._combined_loader]
    else:
        loaders = [getattr(trainer._active_loop, "_combined_loader", None)]
    return [loader for loader in loaders if loader is not None]


def _worker_iterators(loaders: list[CombinedLoader]) -> list[Any]:
    found: list[Any] = []
    for loader in loaders:
        if loader._iterator is not None:
            found += loader._iterator.iterators
        # a DataLoader with persistent workers holds on to its iterator
        found += [getattr(iterable, "_iterator", None) for iterable in loader.flattened]
    # not by class: torchdata's `StatefulDataLoader` has an iterator with the same parts that isn't a subclass
    return [
        iterator
        for iterator in {id(iterator): iterator for iterator in found}.values()
        if hasattr(iterator, "_shutdown_workers") and isinstance(getattr(iterator, "_workers", None), list)
    ]


def _shut_down(iterator: Any) -> None:
    # `del` isn't enough: the traceback holds the iterator if the exception came from a fetch. As in PyTorch's own call
    # from `__del__`, an error here must not change how the run ends (#21703)
    with suppress(Exception):
        iterator._shutdown_workers()


@contextmanager
def _expect_worker_deaths() -> Generator[None, None, None]:
    """Keeps PyTorch's SIGCHLD handler from raising for a worker that gets killed, or that aborts on its way out."""
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_quietly(*args: Any) -> None:
        with suppress(RuntimeError):
            handler(*args)

    signal.signal(signal.SIGCHLD, handle_quietly)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


def _join_all(joinables: list, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for joinable in joinables:
        joinable.join(max(0.0, deadline - time.monotonic()))
