"""Stops the workers of any number of DataLoader iterators within one deadline.

This takes the place of torch's own shutdown, which waits for the workers one by one, five seconds each.
"""

import os
import signal
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from pathlib import Path

import torch

from ..clock import monotonic
from ..report import Fate, Worker
from .workers import Pool, pipe_of, processes_of

# Python reports this exit code for every child of a fork server that has died, even for a living one.
FORK_SERVER_GONE = 255
_LOCK_SECONDS = 0.25
_FEEDER_SECONDS = 0.2
_REAP_SECONDS = 2.0  # the kernel needs milliseconds, but a large process on a busy machine may need more


def stop_workers(iterators: list[Pool], timeout: float) -> list[Worker]:
    deadline = monotonic() + timeout
    for iterator in iterators:
        iterator._shutdown = True
    processes = [process for iterator in iterators for process in processes_of(iterator)]
    fates: dict[BaseProcess, Fate] = {
        process: "left" if _is_living(process) else "already dead" for process in processes
    }
    try:
        # The pin-memory thread goes first: it may be in the middle of a batch that a worker is still writing.
        unread = [iterator for iterator in iterators if _stop_pin_thread(iterator, deadline - timeout / 2)]
        for iterator in iterators:
            _ask_to_leave(iterator)
        _wait(processes, [pipe_of(iterator._worker_result_queue) for iterator in unread], deadline)
    finally:
        for process in filter(_is_living, processes):
            _kill(process)
            fates[process] = "killed"
        _wait(processes, [], monotonic() + _REAP_SECONDS)
        _close_queues(iterators)
        _remove_shared_memory(processes)
    return [Worker(process.pid or 0, fate) for process, fate in fates.items()]


def _is_living(process: BaseProcess) -> bool:
    return process.is_alive() or _is_orphan(process)


def _is_orphan(process: BaseProcess) -> bool:
    """SIGTERM to the group ends the fork server, and Python then takes its living children for dead."""
    pid = process.pid if process.exitcode == FORK_SERVER_GONE and os.name == "posix" else None
    with suppress(OSError):
        return pid is not None and os.getpgid(pid) == os.getpgrp() and not _is_zombie(pid)
    return False


def _is_zombie(pid: int) -> bool:
    """In a container, nobody may reap an orphan."""
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_bytes().rpartition(b")")[2].split()[0] == b"Z"


def _kill(process: BaseProcess) -> None:
    if process.pid and _is_orphan(process):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    else:
        process.kill()


def _stop_pin_thread(iterator: Pool, deadline: float) -> bool:
    """Returns whether nobody reads the iterator's result queue any more."""
    thread = getattr(iterator, "_pin_memory_thread", None)
    if thread is None:
        return True
    iterator._pin_memory_thread_done_event.set()
    iterator._worker_result_queue.put((None, None))  # wakes it
    thread.join(max(0, deadline - monotonic()))
    return not thread.is_alive()


def _ask_to_leave(iterator: Pool) -> None:
    done = iterator._workers_done_event
    lock = vars(done)["_cond"]
    # A worker that was killed while it looked at the event holds its lock for ever.
    if lock.acquire(timeout=_LOCK_SECONDS):
        lock.release()
        done.set()
        for queue in iterator._index_queues:
            queue.put(None)


def _wait(processes: list[BaseProcess], pipes: list[connection.Connection], deadline: float) -> None:
    """Wait for the processes to end, and empty the pipes so that none of them is blocked on writing."""
    while (living := list(filter(_is_living, processes))) and monotonic() < deadline:
        # A worker's own children can hold its sentinel open, so the wait is sliced.
        watched = [each.sentinel for each in living if each.is_alive()] + (pipes if os.name == "posix" else [])
        for ready in connection.wait(watched, min(0.02, deadline - monotonic())):
            if isinstance(ready, connection.Connection):
                os.read(ready.fileno(), 1 << 20)  # raw bytes, since the last message may never be completed


def _close_queues(iterators: list[Pool]) -> None:
    deadline = monotonic() + _FEEDER_SECONDS
    for iterator in iterators:
        iterator._worker_result_queue.cancel_join_thread()
        iterator._worker_result_queue.close()
        for queue in iterator._index_queues:
            _close_index_queue(queue, deadline)


def _close_index_queue(queue: "Queue[object]", deadline: float) -> None:
    """Its feeder thread may be blocked on a full pipe to a dead worker, and ends only once that is emptied."""
    feeder = getattr(queue, "_thread", None)
    if feeder is None or os.name != "posix":
        queue.close()
        return
    # A duplicate, because the feeder closes the original as it ends.
    with open(os.dup(pipe_of(queue).fileno()), "rb", buffering=0) as pipe:
        queue.close()
        while feeder.is_alive() and monotonic() < deadline:
            if connection.wait([pipe.fileno()], 0.001) and not pipe.read(1 << 20):
                break


def _remove_shared_memory(processes: list[BaseProcess]) -> None:
    """torch unlinks a segment right after creating it, so one that still has a name is from a worker cut short."""
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        for process in processes:
            for segment in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
                with suppress(OSError):
                    segment.unlink()
