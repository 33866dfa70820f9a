"""A run with much state, which fails at a chosen place and is then run again. ``benchmarks/soak.py`` uses it."""

import os
import pickle
import random
import signal
import sys
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from lightning_graceful import last_report
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from . import training
from .jobs import Fork, JobFailed
from .ranks import environments
from .training import Rows, Stream, make_trainer, rows_of, weights

TRACED = (os.path.dirname(pl.callbacks.__path__[0]) + os.sep, __file__, training.__file__)


class Injected(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    """In the ``nth`` call of ``site``, or with the site "line", at the ``nth`` line from the start of training."""

    site: str = ""
    nth: int = 0
    rank: int | None = 0
    kills: bool = False


class Injector:
    """No object of the run refers to it, or its count would be saved."""

    fault, count, where, step = Fault(), 0, None, 0
    trainer = None

    @classmethod
    def reach(cls, site, where=None):
        if site == cls.fault.site and cls.fault.rank in (None, cls.trainer.global_rank):
            cls.count += 1
            if cls.count == cls.fault.nth:
                cls.where, cls.step = where or site, cls.trainer.global_step
                if cls.fault.kills:
                    signal.raise_signal(signal.SIGKILL)
                raise Injected(cls.where)


def trace(frame, event, _):
    code = frame.f_code
    if event == "call":
        is_ours = code.co_name in ("reach", "life") or os.getpid() != Injector.pid
        return trace if code.co_filename.startswith(TRACED) and not is_ours else None
    if event == "line":
        Injector.reach("line", f"{os.path.basename(code.co_filename)}:{frame.f_lineno}")
    return trace


reach = lambda site: Injector.reach(site)  # noqa: E731


class Samples(Rows):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        reach("sample")
        return row


class Backward(torch.autograd.Function):
    forward = staticmethod(lambda context, value: value.clone())
    backward = staticmethod(lambda context, gradient: reach("backward") or gradient)


class Meter:
    def __init__(self):
        self.total, self.counts = 0.0, np.zeros(3)


class Busy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3))
        self.last = torch.nn.Linear(8, 1)
        self.register_buffer("level", torch.zeros(()))
        self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.outputs, self.history, self.meter = [], [], Meter()
        self.generator, self.seen, self.scale = torch.Generator().manual_seed(1), 0, 1.0

    def loss(self, batch):
        rows = rows_of(batch)
        return (self.last(Backward.apply(self.first(rows / 16))) - rows[:, 1:2]).square().mean()

    def work(self, batch):
        self.seen += 1
        noise = torch.rand((), generator=self.generator) + random.random() + np.random.normal()
        loss = self.loss(batch) * (self.scale + noise / 10)
        self.level = 0.9 * self.level + loss.detach()
        self.meter.total += loss.item()
        self.meter.counts[self.seen % 3] += 1
        self.outputs.append(loss.detach())
        self.train_mean(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=4)
        self.log("train_mean", self.train_mean, on_step=False, on_epoch=True, batch_size=4)
        reach("step")
        return loss

    def training_step(self, batch, batch_idx):
        return self.work(batch)

    def on_train_batch_start(self, batch, batch_idx):
        reach("batch start")

    def on_before_optimizer_step(self, optimizer):
        reach("before optimizer")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.history.append((batch_idx, outputs["loss"].item(), rows_of(batch).sum().item(), random.random()))
        reach("module's batch end")

    def on_train_epoch_start(self):
        self.scale *= 0.9
        reach("epoch start")

    def on_train_epoch_end(self):
        self.history.append((torch.stack(self.outputs).mean().item(), self.trainer.callback_metrics["loss"].item()))
        self.outputs.clear()
        reach("epoch end")

    def validation_step(self, batch, batch_idx):
        self.val_mean.update(loss := self.loss(batch))
        self.log("val_loss", loss, batch_size=4, sync_dist=True)
        reach("validation")

    def on_validation_epoch_end(self):
        self.history.append(self.val_mean.compute().item())
        self.val_mean.reset()

    def on_train_end(self):
        if not self.trainer.interrupted:
            reach("train end")

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.Adam(self.parameters(), lr=0.01), torch.optim.lr_scheduler
        optimizer.register_step_post_hook(lambda *_: reach("optimizer"))
        if not self.automatic_optimization:
            return optimizer
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.9, patience=0, threshold=0.5)
        each_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "train_mean"}]


class Manual(Busy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.work(batch))
        self.optimizers().step()
        return loss.detach()


class Fetching(Busy):
    def training_step(self, dataloader_iter):
        return self.work(next(dataloader_iter)[0])


class Averager(pl.Callback):
    def __init__(self):
        self.average, self.updates, self.validations = torch.zeros(1, 8), 0, 0

    def state_dict(self):
        return {"average": self.average, "updates": self.updates, "validations": self.validations}

    def load_state_dict(self, state):
        vars(self).update(state)

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.average.lerp_(pl_module.last.weight.detach(), 0.1)
        self.updates += 1
        reach("batch end")

    def on_validation_end(self, trainer, pl_module):
        self.validations += 1
        reach("validation end")


class Log(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if Injector.trainer.is_global_zero:
            reach("logger")
        super().log_metrics(metrics, step)


class Tracer(pl.Callback):
    def on_train_start(self, trainer, pl_module):
        if Injector.fault.site == "line":
            Injector.pid = os.getpid()
            sys.settrace(trace)

    def on_fit_end(self, trainer, pl_module):
        sys.settrace(None)


@dataclass(frozen=True)
class Setup:
    model: type = Busy
    data: str = "indexed"
    workers: int = 0
    ranks: int = 1
    saves: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def loaders(self):
        options, length = {"batch_size": 4, "num_workers": self.workers}, 24 * self.ranks
        return {
            "indexed": lambda: DataLoader(Samples(length, noisy=True), shuffle=True, **options),
            "stream": lambda: DataLoader(Stream(length, noisy=True), **options),
            "stateful": lambda: StatefulDataLoader(Samples(length, noisy=True), shuffle=True, **options),
            "two": lambda: [DataLoader(Samples(length, noisy=True), shuffle=True, **options) for _ in range(2)],
        }[self.data](), DataLoader(Rows(8 * self.ranks, noisy=True), 4)


@dataclass
class Life:
    state: object = None
    error: str | None = None
    where: str | None = None
    failed_at: int = 0
    began_at: int = 0
    count: int = 0
    checkpoint: str | None = None
    warnings: list = field(default_factory=list)
    output: str = ""


def life(setup, fault, directory):
    os.makedirs(directory, exist_ok=True)
    os.chdir(directory)
    pl.seed_everything(0, workers=True)
    model, averager, result = setup.model(), Averager(), Life()
    began = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: steps.append(trainer.global_step))
    # Lightning's own default fails for a Trainer that validates by the clock.
    at_epoch_end = False if isinstance(setup.options.get("val_check_interval"), dict) else None
    stopping = EarlyStopping("val_loss", patience=100, strict=False, check_on_train_epoch_end=at_epoch_end)
    callbacks = (averager, began, Tracer(), stopping, ModelCheckpoint("saved", **setup.saves))
    ranks = {"strategy": "ddp", "devices": setup.ranks} if setup.ranks > 1 else {}
    trainer, steps = make_trainer(*callbacks, logger=Log("."), log_every_n_steps=2, **ranks, **setup.options), []
    Injector.fault, Injector.trainer = fault, trainer
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, *setup.loaders(), ckpt_path="last")
        except Exception as error:
            result.error = repr(error)
            if not fault.nth:
                raise
        finally:
            sys.settrace(None)
    # Only rank 0's buffers count, since DDP sends them to the others.
    own = {name: value for name, value in weights(model).items() if trainer.is_global_zero or "weight" in name}
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    result.state = {
        **own,
        "attributes": (model.seen, model.scale, model.meter.total, model.meter.counts.tolist(), rate),
        "history": model.history,
        "callbacks": (averager.average.tolist(), averager.updates, averager.validations, stopping.wait_count),
        "counters": (trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped),
    }
    result.warnings = [str(each.message) for each in warned if "not exact" in str(each.message)]
    result.where, result.failed_at, result.count = Injector.where, Injector.step, Injector.count
    result.began_at, result.checkpoint = steps[0] if steps else -1, last_report(trainer).checkpoint
    return pickle.loads(pickle.dumps(result))


def run(setup, fault=Fault(), directory="run"):
    """A ``Life`` for each rank, or None for one that was killed."""
    each = environments(setup.ranks) if setup.ranks > 1 else [{}]
    jobs, lives = [Fork(life, setup, fault, directory, env=env) for env in each], []
    for rank, job in enumerate(jobs):
        if fault.kills and rank == fault.rank and job._process.wait(60) == -signal.SIGKILL:
            job.wait()
            lives.append(None)
        else:
            lives.append(replace(job.result(), output=job.output))
    return lives


def differences(lives, whole):
    pairs = zip(lives, whole, strict=True)
    return [name for ours, theirs in pairs for name in theirs.state if ours.state[name] != theirs.state[name]]


def random_setup(chooser, ranks=1):
    model = chooser.choice([Busy, Busy, Busy, Manual, Fetching] if ranks == 1 else [Busy])
    options = chooser.choice([{}, {"val_check_interval": 3}, {"max_steps": 5}, {"enable_progress_bar": True}])
    if model is Busy:
        options = options | {"accumulate_grad_batches": chooser.choice([1, 1, 3, 4])}
    data = chooser.choice(["indexed", "indexed", "stream", "stateful", "two"] if ranks == 1 else ["indexed"])
    saves = chooser.choice([{}, {"save_last": True, "monitor": "val_loss"}, {"every_n_train_steps": 3}])
    return Setup(model, data, chooser.choice([0, 0, 0, 2]), ranks, saves, options)


def judge(setup, fault, whole):
    failed = run(setup, fault)
    witnesses = [each for each in failed if each is not None]
    if not any(each.error for each in witnesses):
        return "the error was caught"
    saved = next((each.checkpoint for each in witnesses if each.checkpoint), None)
    story = f"{setup}, {fault}, at {[each.where for each in witnesses]}, saved {saved}"
    try:
        resumed = run(setup)
    except JobFailed as error:
        raise AssertionError(f"the resume failed: {story}\n{error}") from None
    if any(each.warnings for each in resumed):
        return f"{'saved' if saved else 'unsaved'}, warned"
    if not saved and Path("run").joinpath("saved").exists() and witnesses[0].state == whole[0].state:
        return "the run had finished"
    assert not (wrong := differences(resumed, whole)), f"silently wrong in {wrong}: {story}"
    if not saved:
        return "unsaved, exact"
    assert resumed[0].began_at >= max(each.failed_at for each in witnesses), f"a finished step was lost: {story}"
    return "saved, exact"


def error_trial(seed):
    """An error at a random line of the user's or Lightning's code."""
    chooser = random.Random(seed)
    setup = random_setup(chooser)
    whole = run(setup, Fault("line"), "whole")
    return judge(setup, Fault("line", chooser.randrange(whole[0].count) + 1), whole)


def lost_rank_trial(seed):
    """One of two ranks raises, or is killed, at a random line."""
    chooser = random.Random(seed)
    setup, rank = random_setup(chooser, ranks=2), chooser.randrange(2)
    whole = run(setup, Fault("line", rank=rank), "whole")
    fault = Fault("line", chooser.randrange(whole[rank].count) + 1, rank, kills=chooser.random() < 0.5)
    return f"{'killed' if fault.kills else 'raised'}: {judge(setup, fault, whole)}"
