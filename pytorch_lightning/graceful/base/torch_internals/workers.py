"""A DataLoader's worker processes, behind functions that hide torch's private names. torchdata uses the same ones."""

import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, cast

import torch

from .seams import INIT_FN

if TYPE_CHECKING:
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

Pool: TypeAlias = "_MultiProcessingDataLoaderIter"
WorkerInit = Callable[[int], None]

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


def is_loader_worker(process: BaseProcess) -> bool:
    target = getattr(process, "_target", None)
    return getattr(target, "__name__", None) == "_worker_loop" and target.__module__ in _WORKER_MODULES


def wrap_worker_init(process: BaseProcess, wrap: Callable[[WorkerInit | None], WorkerInit]) -> None:
    arguments = list(vars(process)["_args"])
    arguments[INIT_FN] = wrap(arguments[INIT_FN])
    vars(process)["_args"] = tuple(arguments)


def die_with_parent() -> None:
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]


def is_pool(iterator: object) -> TypeGuard[Pool]:
    return hasattr(iterator, "_try_get_data")


def processes_of(pool: Pool) -> list[BaseProcess]:
    """A pool may still be under construction."""
    return list(getattr(pool, "_workers", ()))


def pipe_of(queue: object) -> Connection:
    return cast(Connection, getattr(queue, "_reader", None))


def is_running(pool: Pool) -> bool:
    return not getattr(pool, "_shutdown", True)


def dismissed(pool: Pool) -> list[BaseProcess]:
    """The workers from which no further batch is expected."""
    is_needed = getattr(pool, "_workers_status", None) or [True] * len(processes_of(pool))
    return [process for n, process in enumerate(processes_of(pool)) if not (is_running(pool) and is_needed[n])]


def next_to_deliver(pool: Pool) -> int | None:
    task = getattr(pool, "_task_info", {}).get(getattr(pool, "_rcvd_idx", None))
    return task[0] if task else None


def has_timeout(pool: Pool) -> bool:
    return bool(pool._timeout > 0)


def intercept_wait(pool: Pool, wait: Callable[..., tuple[bool, object]] | None) -> None:
    """Put ``wait(timeout)`` in the place of the pool's wait for a batch, or take it away again."""
    if wait is None:
        del vars(pool)["_try_get_data"]
    else:
        vars(pool)["_try_get_data"] = wait


def wait_for_batch(pool: Pool, seconds: float) -> tuple[bool, object]:
    # A wait with a limit builds a selector. Sparing it pays for the rest of what we add to a batch.
    limit = None if _has_arrived(pool) else seconds
    return cast(tuple[bool, object], type(pool)._try_get_data(pool, limit))


def _has_arrived(pool: Pool) -> bool:
    """False where that cannot be told: on Windows, and with a pin-memory thread."""
    pipe = pipe_of(getattr(pool, "_data_queue", None))
    if pipe is None or not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(0))


def forget_persistent(loader: object, pool: Pool) -> None:
    """The loader then starts new workers on its next use."""
    if getattr(loader, "_iterator", None) is pool:
        vars(loader)["_iterator"] = None


def silence(pool: Pool) -> None:
    """Keep torch's SIGCHLD handler from raising for a dead worker."""
    if getattr(pool, "_worker_pids_set", False):
        pool._worker_pids_set = False
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(pool))  # type: ignore[attr-defined]


def has_sigchld_handler() -> bool:
    return bool(getattr(getattr(torch.utils.data._utils, "signal_handling", None), "_SIGCHLD_handler_set", False))


@contextmanager
def before_sigchld_handler(handle: Callable[[Callable[[], object]], None]) -> Iterator[None]:
    """Stand in front of torch's handler, which raises wherever the main thread is. ``handle`` gets it to call."""
    module = torch.utils.data._utils.signal_handling
    before, was_set = signal.getsignal(signal.SIGCHLD), module._SIGCHLD_handler_set
    # Stock Lightning removes the handler behind torch's back, so torch's own flag cannot be trusted.
    module._SIGCHLD_handler_set = False
    module._set_SIGCHLD_handler()
    torch_handler = signal.getsignal(signal.SIGCHLD)

    def handler(signum: int, frame: FrameType | None) -> None:
        handle(lambda: callable(torch_handler) and torch_handler(signum, frame))

    signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGCHLD) is handler:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL if before is None else before)
            module._SIGCHLD_handler_set = was_set
