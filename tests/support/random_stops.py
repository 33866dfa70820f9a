"""Signals at seeded random moments. A trial returns how the job ended, and raises if that was wrong."""

import itertools
import json
import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from . import ranks
from .jobs import Fork, wait_for
from .resumable import Recipe, assert_same
from .training import Spy, loader

EXCEPTIONS = {
    signal.SIGINT: "KeyboardInterrupt: ",
    signal.SIGTERM: "SIGTERMException: 143",
    signal.SIGHUP: "SIGTERMException: 129",
}


class Window(Spy):
    """Says when ``fit`` has got to its ``opens_at``-th hook, and keeps it from returning before the signal is sent."""

    def __init__(self, opens_at=0):
        super().__init__()
        self.opens_at, self.times, self.exception = opens_at, [], None

    def called(self, hook, trainer):
        super().called(hook, trainer)
        if len(self.times) == self.opens_at:
            Path(f"began-{trainer.global_rank}").write_text(str(os.getpid()))
        self.times.append(time.monotonic())
        if hook == "teardown":
            wait_for(Path("sent").exists)

    def on_exception(self, trainer, pl_module, exception):
        super().on_exception(trainer, pl_module, exception)
        self.exception = f"{type(exception).__name__}: {exception}"


def open_window():
    for path in [*Path().glob("began-*"), Path("sent")]:
        path.unlink(missing_ok=True)


def began(rank=0):
    path = Path(f"began-{rank}")
    return int(wait_for(lambda: path.exists() and path.read_text(), 100))


@dataclass(frozen=True)
class Job:
    workers: int
    method: str = "fork"
    persistent: bool = False

    def recipe(self, window=None):
        options = (
            {"multiprocessing_context": self.method, "persistent_workers": self.persistent} if self.workers else {}
        )
        return Recipe(
            lambda: loader(48, noisy=True, shuffle=True, num_workers=self.workers, **options),
            lambda: loader(12, noisy=True),
            callbacks=lambda: [window] if window else [],
            options={"accumulate_grad_batches": 2, "val_check_interval": 5},
        )

    def watched(self, opens_at=0):
        window = Window(opens_at)
        leg = self.recipe(window).run(0, None, lambda place: False)
        return leg, window


@cache
def undisturbed(job):
    open_window()
    Path("sent").touch()
    leg, window = Fork(job.watched).result(200)
    return leg, [later - earlier for earlier, later in itertools.pairwise(window.times)]


def signal_a_worker(process, signum, chooser):
    """Returns the worker that got the signal, if there was one."""
    with suppress(psutil.Error, IndexError):
        family = psutil.Process(process.pid).children(recursive=True)
        worker = chooser.choice([child for child in family if child.name() == "pt_data_worker"])
        assert worker.pid > 1
        worker.send_signal(signum)
        return worker
    return None


def stop_at_random(job, signum, target, chooser, resume=True):
    whole, gaps = undisturbed(job)
    # Uniform over the run's time, but counted from the last hook, so that it holds when the machine's load changes.
    (hook,) = chooser.choices(range(len(gaps)), gaps)
    open_window()
    process = Fork(job.watched, hook)
    began()
    time.sleep(chooser.uniform(0, gaps[hook]))
    worker = signal_a_worker(process, signum, chooser) if target == "worker" else None
    if worker is None:
        process.signal(signum, group=target == "group")
    else:  # a worker that has already left its loop can tell nobody
        with suppress(AssertionError):
            wait_for(lambda: "stopping" in process.printed() or not is_alive(worker), 30)
    was_heard = worker is None or "stopping" in process.printed() or is_alive(worker)
    Path("sent").touch()
    leg, window = process.result(200)
    calls, exception = window.calls, window.exception
    assert "Traceback" not in process.output and "Exception ignored" not in process.output, process.output
    assert calls["on_train_end"] == calls["on_train_start"], calls
    if exception is None and not was_heard:
        return "the worker was already exiting"
    assert (exception, calls["on_exception"]) == (EXCEPTIONS[signum], 1), process.output
    if leg.checkpoint is None:
        has_trained = any(event[0] == "batch" for event in leg.events)
        assert not has_trained or leg.weights == whole.weights, process.output
        return "after the last safe point" if has_trained else "before the first step"
    if resume:
        assert_same([leg, job.recipe().leg(seed=1, resume=leg.checkpoint)], whole)
    return "saved and resumed" if resume else "saved"


def is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ten_workers_trial(seed):
    return stop_at_random(Job(10), signal.SIGINT, "group", random.Random(seed), resume=False)


def soak_trial(seed):
    chooser = random.Random(seed)
    # Each spawned worker takes seconds to import torch, so these are few.
    (method,) = chooser.choices(["fork", "spawn", "forkserver"], [97, 1.5, 1.5])
    job = (
        Job(chooser.choice([0, 1, 2, 4]), method, chooser.random() < 0.5) if method == "fork" else Job(1, method, True)
    )
    return stop_at_random(job, chooser.choice(list(EXCEPTIONS)), chooser.choice(["group", "main", "worker"]), chooser)


def ranks_trial(seed):
    chooser = random.Random(seed)
    count, signum = (2, 4)[seed % 2], chooser.choice(list(EXCEPTIONS))
    hook = 0 if seed % 3 == 2 else 40  # from the start, or from inside training however slow the start is
    open_window()
    job = ranks.start(
        "preloaded", devices=count, workers=chooser.randrange(2), window=hook, options={"max_epochs": 999}
    )
    pid = [began(rank) for rank in range(count)][chooser.randrange(count)]
    time.sleep(chooser.uniform(0, 1))
    assert pid > 1 and os.getsid(pid) == job.pid
    os.kill(pid, signum)
    ended = ranks.finish(job, quiet=True)
    seen = list(ended.ranks.values())
    assert [rank["on_exception"] for rank in seen] == [[EXCEPTIONS[signum]]] * count, ended.output
    assert len({(rank["step"], json.dumps(rank["weights"])) for rank in seen}) == 1, ended.output
    if seen[0]["step"] == 0:
        return "before the first step"
    assert ranks.assert_stopped_together(ended, EXCEPTIONS[signum], count), ended.output
    return f"{count} ranks saved together"
