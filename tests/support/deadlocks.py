"""A job that deadlocks at a chosen place, on its last rank or on the one that saves."""

import ctypes
import json
import os
import signal
import time
from dataclasses import asdict
from pathlib import Path

import torch
from lightning_graceful import configure, last_report
from lightning_graceful.control import deadlines
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from .jobs import Fork, exit_as_python, wait_for
from .ranks import environments, fork_children
from .training import Model, Rows, deadlock, make_trainer

WAITS = {
    "python": lambda: time.sleep(600),
    "native": deadlock,
    "gil": lambda: deadlock(ctypes.PyDLL),
    "collective": lambda: torch.distributed.recv(torch.zeros(1), 0),
}


def the_deadlock(kind):
    Path("hanging").touch()
    WAITS[kind]()


class Unsaveable:
    def __reduce__(self):
        the_deadlock("python")


class Unreadable(Rows):
    def __init__(self, sticks):
        super().__init__(128)
        self.sticks = sticks

    def __getitem__(self, index):
        if self.sticks and index >= 32:
            wait_for(Path("fetching").exists)
            the_deadlock("python")
        return super().__getitem__(index)


class Deadlocking(Model):
    def __init__(self, place, kind):
        super().__init__()
        self.place, self.kind = place, kind

    def is_at(self, place):
        return place == self.place and self.global_rank == self.trainer.world_size - 1

    def train_dataloader(self):
        return DataLoader(Unreadable(self.is_at("worker")), 4, num_workers=1, multiprocessing_context="fork")

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and self.is_at("step"):
            the_deadlock(self.kind)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2 and self.is_at("hook"):
            the_deadlock(self.kind)
        if batch_idx == 7:
            Path("fetching").touch()

    def on_save_checkpoint(self, checkpoint):
        if self.place == "save":
            checkpoint["stuck"] = Unsaveable()

    def on_train_end(self):
        Path(f"ended-{self.global_rank}").touch()


def fit(place, kind, settings, **options):
    # The deadlines' clock stands still until the deadlock, so that a busy machine is no stall.
    deadlines.monotonic = lambda: time.monotonic() * Path("hanging").exists()
    configure(worker_timeout=0.1, **settings)
    saver = ModelCheckpoint("saved", every_n_train_steps=3)
    trainer = make_trainer(saver, logger=CSVLogger("logs", "", ""), use_distributed_sampler=False, **options)
    try:
        trainer.fit(Deadlocking(place, kind))
    finally:
        Path(f"report-{trainer.global_rank}").write_text(json.dumps(asdict(last_report(trainer))))


def start(launcher, *arguments):
    """Returns the jobs: one, or one for each rank."""
    if launcher == "scheduler":
        options = {"strategy": "ddp", "devices": 2}
        return [Fork(exit_as_python, lambda: fit(*arguments, **options), env=env) for env in environments(2)]

    def main():
        fit(*arguments, **({} if launcher == "alone" else {"strategy": launcher, "devices": 2}))

    return [Fork(lambda: (fork_children(main), exit_as_python(main)))]


def run(launcher, place, kind, setting, signum=signal.SIGTERM):
    jobs = start(launcher, place, kind, {setting: 1})
    wait_for(Path("hanging").exists)
    for job in jobs if setting == "stop_timeout" else ():
        if kind == "gil":  # the signal must come when the GIL is gone
            time.sleep(0.3)
        job.signal(signum)
    statuses = [job.wait(40) for job in jobs]
    output = "".join(job.output for job in jobs)
    print(output)
    return statuses, output


def report(rank=0):
    return json.loads(Path(f"report-{rank}").read_text())


def ranks_that_ran_their_hooks():
    return sorted(int(name[-1]) for name in os.listdir() if name.startswith("ended-"))
