"""One job of several ranks, with a fault at an exact place. ``RANKS_PLAN`` has the fields of ``Plan``, as JSON."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.quick_import import quick_import

quick_import("pytorch_lightning")
# ruff: noqa: E402

import psutil
import pytorch_lightning as pl
import torch
from lightning_graceful import configure, last_report
from lightning_graceful.control.run import current_run
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from support.jobs import SESSION_VARIABLE, signal_child, signal_group, signal_self, wait_for
from support.random_stops import Window
from support.resumable import Record
from support.training import Batches, Model, Spy, deadlock, loader, make_trainer, weights, workers


@dataclass
class Plan:
    strategy: str = "ddp"
    devices: int = 2
    nodes: int = 1
    seed: int = 0
    resume: str | None = None
    faults: list = field(default_factory=list)  # of [rank, hook, nth, action]
    workers: int = 0
    rows: int = 64
    uneven: bool = False
    on_exception_checkpoint: bool = False
    then_test: bool = False
    window: int | None = None
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)


def are_other_threads_idle():
    with suppress(psutil.NoSuchProcess):
        others = {thread.id for thread in psutil.Process().threads()} - {threading.get_native_id()}
        return all(psutil.Process(thread).status() == psutil.STATUS_SLEEPING for thread in others)


# Before Python 3.12, a child deadlocks if it is forked just as a gloo thread enters Python to free a tensor. That hits
# stock Lightning too, on a busy machine, and is not what these jobs test.
if sys.version_info < (3, 12):
    os.register_at_fork(before=lambda: wait_for(are_other_threads_idle))


def await_request():
    """Stock Lightning has no run to ask."""
    wait_for(lambda: current_run() is None or current_run().request.signal, 30)


def act(action):
    verb, _, name = action.partition(" ")
    if verb == "self":
        signal_self(signal.Signals[name])
    elif verb == "group":
        signal_group(signal.Signals[name])
    elif verb == "launcher":
        # The job's first process, which torchrun does not leave in this rank's session.
        launcher = int(os.environ[SESSION_VARIABLE].split()[-1])
        assert launcher > 1 and launcher in (os.getpid(), os.getppid())
        os.kill(launcher, signal.Signals[name])
        await_request()
    elif verb == "raise":
        raise ValueError("the original error")
    elif verb == "worker":
        signal_child(workers()[0].pid, signal.Signals[name])
        await_request()
    elif verb == "hang":
        Path("hanging").touch()
        deadlock() if name == "in C" else time.sleep(600)


class Faults(Spy):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def called(self, hook, trainer):
        super().called(hook, trainer)
        for rank, *place, action in self.faults:
            if [rank, *place] == [trainer.global_rank, hook, self.calls[hook]]:
                act(action)


class Witness(Record):
    """Writes down what this rank has seen, and then uses a collective."""

    def __init__(self):
        super().__init__()
        self.seen = {"on_exception": [], "on_train_end": 0, "gathered": None}

    def on_exception(self, trainer, pl_module, exception):
        self.seen["on_exception"].append(f"{type(exception).__name__}: {exception}")
        self.write(trainer)

    def on_train_end(self, trainer, pl_module):
        self.seen["on_train_end"] += 1
        self.write(trainer)
        self.seen["gathered"] = pl_module.all_gather(torch.tensor(trainer.global_step)).tolist()
        self.write(trainer)

    def write(self, trainer):
        state = {"step": trainer.global_step, "weights": weights(trainer.lightning_module), "events": self.events}
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(self.seen | state))


class Ranked(Model):
    def __init__(self, plan):
        super().__init__(width=64)
        self.plan = plan

    def train_dataloader(self):
        return loader(self.plan.rows, noisy=True, shuffle=True, num_workers=self.plan.workers, **self.start_method())

    def start_method(self):
        return {"multiprocessing_context": "fork"} if self.plan.workers else {}

    def val_dataloader(self):
        batches = 40 + 8 * self.global_rank if self.plan.uneven else 2
        return Batches(loader(4 * batches, noisy=True))

    def on_train_start(self):
        if self.trainer.ckpt_path is None:  # or all ranks would draw the same numbers
            pl.seed_everything(self.plan.seed + self.global_rank + 100, verbose=False)
            os.environ["PL_GLOBAL_SEED"] = str(self.plan.seed)

    def on_validation_batch_start(self, *args):
        time.sleep(0.01 * self.plan.uneven)  # so that there is a validation left to cut short


def main(plan):
    pl.seed_everything(plan.seed)
    configure(**plan.settings)
    callbacks = [Faults(plan.faults), Witness(), ModelCheckpoint("saved")]
    callbacks += [OnExceptionCheckpoint("rescue")] * plan.on_exception_checkpoint
    callbacks += [Window(plan.window)] * (plan.window is not None)
    model = Ranked(plan)
    trainer = make_trainer(
        *callbacks, strategy=plan.strategy, devices=plan.devices, num_nodes=plan.nodes, **plan.options
    )
    try:
        trainer.fit(model, ckpt_path=plan.resume)
    except ValueError:
        if not plan.then_test:
            raise
    finally:
        if trainer.global_rank == 0:
            report = last_report(trainer)
            Path("launcher.json").write_text(
                json.dumps({"weights": weights(model), "report": report and asdict(report)})
            )
    if plan.then_test:
        print("tested", trainer.test(model, loader(), verbose=False))


if __name__ == "__main__":
    main(Plan(**json.loads(os.environ["RANKS_PLAN"])))
