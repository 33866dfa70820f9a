"""What the Trainer needs to know about the worker processes of PyTorch's DataLoader."""

import re
import signal
import time
import traceback
from types import FrameType
from typing import Optional

from torch.utils.data._utils.worker import _worker_loop
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.combined_loader import CombinedLoader

_DEAD_WORKERS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)")
# the connection to a dying worker breaks some time before its exit code can be read
_EXIT_LAG_SECONDS = 0.5


def _active_loaders(trainer: "pl.Trainer") -> list[CombinedLoader]:
    if trainer.state.fn == TrainerFn.FITTING:
        loaders = [trainer.fit_loop._combined_loader, trainer.fit_loop.epoch_loop.val_loop._combined_loader]
    else:
        loaders = [getattr(trainer._active_loop, "_combined_loader", None)]
    return [loader for loader in loaders if loader is not None]


def _worker_iterators(trainer: "pl.Trainer") -> set[_MultiProcessingDataLoaderIter]:
    """Returns the iterators of the current run whose workers haven't been shut down."""
    found: list[object] = []
    for loader in _active_loaders(trainer):
        if loader._iterator is not None:
            found += loader._iterator.iterators
        # a DataLoader with persistent workers holds on to its iterator
        found += [getattr(iterable, "_iterator", None) for iterable in loader.flattened]
    return {it for it in found if isinstance(it, _MultiProcessingDataLoaderIter) and not it._shutdown}


def _is_starting_workers(frame: Optional[FrameType]) -> bool:
    running = {caller.f_code for caller, _ in traceback.walk_stack(frame)}
    # a forked worker keeps the stack of its parent below its own loop
    return _MultiProcessingDataLoaderIter.__init__.__code__ in running and _worker_loop.__code__ not in running


def _is_from_interrupted_worker(trainer: "pl.Trainer", error: Exception) -> bool:
    """Returns whether ``error`` is how PyTorch noticed that SIGINT has ended a worker."""
    report = _DEAD_WORKERS.match(str(error)) if type(error) is RuntimeError else None
    if report is None and not isinstance(error, (ConnectionError, EOFError, FileNotFoundError)):
        return False
    suspects = [
        worker
        for iterator in _worker_iterators(trainer)
        for worker, is_active in zip(iterator._workers, iterator._workers_status)
        if (str(worker.pid) in report[1].split(", ") if report else is_active)
    ]
    deadline = time.monotonic() + _EXIT_LAG_SECONDS
    while suspects and all(worker.is_alive() for worker in suspects) and time.monotonic() < deadline:
        time.sleep(0.01)
    exit_codes = {worker.exitcode for worker in suspects} - {None}
    # the worker loop catches `KeyboardInterrupt` and returns, which it otherwise only does when told to
    return bool(exit_codes) and exit_codes <= {0, -signal.SIGINT}
