"""Times jobs that take turns on one core, since a shared machine's speed changes by tens of percent within seconds."""

import itertools
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass

from harness import scratch_directory

from support.jobs import Fork

CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Times:
    steps: float
    ends: float  # the first and the last turn, which hold the start and the end of `fit`
    cpu: float

    @property
    def whole(self) -> float:
        return self.steps + self.ends


class Turns:
    def __init__(self, mine: multiprocessing.Semaphore, following: multiprocessing.Semaphore) -> None:
        self._mine, self._following = mine, following
        self._seconds: list[float] = []

    def time(self, work: Callable[[], None]) -> Times:
        """The first and the last turn are empty, so that no job's set-up or exit falls into another's time."""
        self._take()
        self.pass_on()
        cpu = _cpu_seconds()
        work()
        cpu = _cpu_seconds() - cpu
        self.pass_on()
        self._following.release()
        _, first, *middle, last = self._seconds
        return Times(sum(middle), first + last, cpu)

    def pass_on(self) -> None:
        self._seconds.append(time.perf_counter() - self._began)
        self._following.release()
        self._take()

    def _take(self) -> None:
        self._mine.acquire()
        self._began = time.perf_counter()


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def use_all_cores(worker_id: int) -> None:
    os.sched_setaffinity(0, CORES)


def take_turns(job: Callable[[Turns], Times], environments: dict[str, dict[str, str]], number: int) -> dict[str, Times]:
    """One round, with a fresh process for each environment. ``number`` picks the order and the core."""

    def run(turns: Turns) -> Times:
        os.sched_setaffinity(0, {CORES[number % len(CORES)]})
        with scratch_directory():
            return job(turns)

    orders = list(itertools.permutations(environments))
    names = orders[number % len(orders)]
    batons = [multiprocessing.Semaphore(name == names[-1]) for name in names]
    jobs = {
        name: Fork(run, Turns(batons[place - 1], batons[place]), env=environments[name])
        for place, name in enumerate(names)
    }
    return {name: job.result(300) for name, job in jobs.items()}
