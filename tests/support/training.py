"""A small model, data and callbacks that place a fault at an exact hook."""

import ctypes
import multiprocessing
import random
import sys
import threading
import traceback
from collections import Counter

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


class Rows(Dataset):
    """Row ``i`` starts with ``i``. With ``noisy``, the rest comes from all three global generators."""

    def __init__(self, length=16, noisy=False):
        self.length, self.noisy = length, noisy

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        rest = [random.gauss(0, 1), np.random.normal(), torch.rand(()).item()] if self.noisy else [index % 3, 1, 0.5]
        return torch.tensor([index, *rest], dtype=torch.float32)


class Stream(IterableDataset):
    def __init__(self, length=16, noisy=False):
        self.rows = Rows(length, noisy)

    def __iter__(self):
        info = get_worker_info()
        share = range(len(self.rows)) if info is None else range(info.id, len(self.rows), info.num_workers)
        return (self.rows[index] for index in share)


class Stuck(Rows):
    """From ``first`` on, a row never comes: the worker sits in C, holding the GIL."""

    def __init__(self, first, length=64):
        super().__init__(length)
        self.first, self.may_stick, self.stuck = first, multiprocessing.Semaphore(0), multiprocessing.Semaphore(0)

    def __getitem__(self, index):
        if index >= self.first:
            self.may_stick.acquire()  # without the GIL, the worker could not send its earlier rows
            self.stuck.release()
            deadlock(ctypes.PyDLL)
        return super().__getitem__(index)

    def await_workers(self, count):
        for _ in range(count):
            self.may_stick.release()
            assert self.stuck.acquire(timeout=60)


def deadlock(library=ctypes.CDLL):
    """Lock a mutex twice. No signal handler runs again on this thread."""
    mutex, libc = ctypes.create_string_buffer(64), library(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def loader(length=16, noisy=False, batch_size=4, **kwargs):
    return DataLoader(Rows(length, noisy), batch_size=batch_size, **kwargs)


class Batches:
    """Not a DataLoader, so Lightning neither knows its insides nor splits it among ranks."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        yield from self.batches


def rows_of(batch):
    return torch.cat([part for part in batch if part is not None]) if isinstance(batch, list | tuple) else batch


class Model(pl.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 1))
        self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.calls = Counter()

    def loss(self, batch):
        rows = rows_of(batch)
        return (self.net(rows / 16) - rows[:, 1:2]).square().mean()

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.train_mean(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(rows_of(batch)))
        self.log("train_mean", self.train_mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        self.val_mean.update(loss)
        self.log("val_loss", loss, batch_size=len(batch), add_dataloader_idx=dataloader_idx > 0)

    def on_validation_epoch_end(self):
        self.log("val_mean", self.val_mean.compute())
        self.val_mean.reset()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def on_train_start(self):
        self.calls["on_train_start"] += 1

    def on_train_end(self):
        self.calls["on_train_end"] += 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Spy(pl.Callback):
    """Counts every hook."""

    def __init__(self):
        self.calls = Counter()

    def called(self, hook, trainer):
        self.calls[hook] += 1

    state_key = property(lambda self: f"{type(self).__name__} {id(self)}")

    def state_dict(self):
        return {}  # so that a resume leaves the counts alone


def _forward_to_called(hook):
    return lambda self, trainer, *args, **kwargs: self.called(hook, trainer)


for _hook in HOOKS:
    setattr(Spy, _hook, _forward_to_called(_hook))


class At(Spy):
    """Runs ``action`` in the ``nth`` call of ``hook``."""

    def __init__(self, hook, action, nth=1):
        super().__init__()
        self.hook, self.action, self.nth = hook, action, nth

    def called(self, hook, trainer):
        super().called(hook, trainer)
        if hook == self.hook and self.calls[hook] == self.nth:
            self.action()


def raiser(error):
    def action(*args, **kwargs):
        raise error

    return action


def make_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return pl.Trainer(callbacks=list(callbacks), **{"max_epochs": 2, "accelerator": "cpu", **quiet, **options})


def weights(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def is_waiting_for_a_batch():
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.name == "_try_get_data" for frame in stack)


def workers():
    return multiprocessing.active_children()
