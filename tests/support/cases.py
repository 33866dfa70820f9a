"""A training script whose data, model, callbacks and Trainer options are drawn from a seed."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import CombinedLoader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader


class Rows(data.Dataset):
    """A row is its index, and a number from each global generator and from the dataset's own."""

    def __init__(self, length):
        self.length, self.generator = length, np.random.default_rng(length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = [random.random() + np.random.normal(), torch.rand(()).item(), self.generator.random()]
        return torch.tensor([int(index) / 16, *noise])


class Stream(data.IterableDataset):
    def __init__(self, length):
        self.length, self.rows = length, Rows(length)

    def __iter__(self):
        worker = data.get_worker_info()
        share = range(self.length) if worker is None else range(worker.id, self.length, worker.num_workers)
        return (self.rows[index] for index in share)


class EpochSampler(data.Sampler):
    def __init__(self, length):
        self.length, self.epoch = length, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.length), self.length))


class InPlaceSampler(data.Sampler):
    def __init__(self, length):
        self.order = list(range(length))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


LOADERS = {
    "sequential": lambda n, **options: data.DataLoader(Rows(n), **options),
    "shuffled": lambda n, **options: data.DataLoader(Rows(n), shuffle=True, **options),
    "own generator": lambda n, **options: data.DataLoader(
        Rows(n), shuffle=True, generator=torch.Generator().manual_seed(1), **options
    ),
    "weighted": lambda n, **options: data.DataLoader(
        Rows(n), sampler=data.WeightedRandomSampler(range(1, n + 1), n), **options
    ),
    "by epoch": lambda n, **options: data.DataLoader(Rows(n), sampler=EpochSampler(n), **options),
    "in place": lambda n, **options: data.DataLoader(Rows(n), sampler=InPlaceSampler(n), **options),
    "stream": lambda n, **options: data.DataLoader(Stream(n), **options),
    "stateful": lambda n, **options: StatefulDataLoader(Rows(n), shuffle=True, **options),
}
CALLBACKS = {
    "early stopping": lambda: callbacks.EarlyStopping("val_loss", patience=2, min_delta=0.05, strict=False),
    "rate monitor": callbacks.LearningRateMonitor,
    "progress bar": callbacks.TQDMProgressBar,
    "accumulation schedule": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 2}),
    "weight averaging": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1),
}
_schedulers = torch.optim.lr_scheduler
SCHEDULERS = {
    "each step": lambda optimizer: {"scheduler": _schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
    "each epoch": lambda optimizer: {"scheduler": _schedulers.ExponentialLR(optimizer, 0.5)},
    "plateau": lambda optimizer: {
        "scheduler": _schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.9, patience=0, threshold=0.5),
        "monitor": "val_loss",
        "strict": False,
    },
}


@dataclass
class Case:
    loaders: list = field(default_factory=lambda: [("shuffled", 8)])
    combined_mode: str = "max_size_cycle"
    loader_options: dict = field(default_factory=lambda: {"batch_size": 2})
    trainer: dict = field(default_factory=lambda: {"max_epochs": 2})
    checkpoint: dict | None = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    schedulers: list = field(default_factory=lambda: ["each step", "each epoch"])
    habits: list = field(default_factory=list)
    ranks: int = 1
    auto_resume: bool = False
    autosave: bool = False

    def train_loader(self):
        loaders = [LOADERS[kind](length, **self.loader_options) for kind, length in self.loaders]
        return loaders[0] if len(loaders) == 1 else CombinedLoader(loaders, self.combined_mode)

    def make_trainer(self, *first_callbacks, **options):
        chosen = [CALLBACKS[name]() for name in self.callbacks]
        savers = [] if self.checkpoint is None else [callbacks.ModelCheckpoint(**self.checkpoint)]
        defaults = {
            "accelerator": "cpu",
            "devices": self.ranks,
            "strategy": "ddp_fork" if self.ranks > 1 else "auto",
            "logger": pl.loggers.CSVLogger("logs", flush_logs_every_n_steps=3),
            "log_every_n_steps": 1,
            "enable_checkpointing": bool(savers),
            "enable_progress_bar": "progress bar" in self.callbacks,
            "enable_model_summary": False,
        }
        return pl.Trainer(callbacks=[*first_callbacks, *chosen, *savers], **defaults | self.trainer | options)


class Model(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.automatic_optimization = case, "manual" not in case.habits
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.mean, self.losses, self.weight = torchmetrics.MeanMetric(), [], 1.0

    def train_dataloader(self):
        return self.case.train_loader()

    def val_dataloader(self):
        return data.DataLoader(Rows(4), batch_size=2)

    def loss(self, batch):
        rows = torch.cat([part for part in batch if part is not None]) if isinstance(batch, list | tuple) else batch
        return (self.net(rows) - rows[:, 1:2]).square().mean()

    def on_train_epoch_start(self):
        if "decays" in self.case.habits:
            self.weight *= 0.9

    def training_step(self, batch, batch_idx):
        loss = self.weight * self.loss(batch)
        self.mean(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        if "collects" in self.case.habits:
            self.losses.append(loss.detach())
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if batch_idx % 2 or self.trainer.is_last_batch:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=2, sync_dist=True)

    def on_train_epoch_end(self):
        if "collects" in self.case.habits:
            self.log("worst", torch.stack(self.losses).max())
            self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [SCHEDULERS[name](optimizer) for name in self.case.schedulers]


def draw_case(chooser, ranks=1):
    def one_of(*values):
        return chooser.choice(values)

    def some_of(names, chance):
        return [name for name in names if chooser.random() < chance]

    # Lightning's DistributedSampler cannot be put into every kind.
    kinds = list(LOADERS) if ranks == 1 else ["sequential", "shuffled", "stream"]
    loaders = [(one_of(*kinds), chooser.randint(8, 14) * ranks) for _ in range(one_of(1, 1, 1, 2))]
    workers = one_of(0, 0, 0, 0, 1, 2)
    case = Case(
        loaders=loaders,
        combined_mode=one_of("min_size", "max_size_cycle", "max_size"),
        loader_options={"batch_size": 2, "drop_last": one_of(False, True)}
        | ({"num_workers": workers, "persistent_workers": one_of(False, True)} if workers else {}),
        callbacks=some_of(CALLBACKS, 0.15),
        schedulers=some_of(SCHEDULERS, 0.5),
        habits=some_of(["collects", "decays"], 0.3) + some_of(["manual"], 0.15),
        ranks=ranks,
        auto_resume=one_of(False, True),
        autosave=one_of(False, False, True),
    )
    has_length = all(kind != "stream" for kind, _ in loaders)
    options = {
        "max_epochs": one_of(2, 3),
        "max_steps": one_of(None, None, None, 5, 8),
        "limit_train_batches": one_of(None, None, 3, 4, 0.8 if has_length else None),
        "limit_val_batches": one_of(None, None, None, 0, 1),
        "val_check_interval": one_of(None, None, 1, 2, 3, 0.5 if has_length else None),
        "check_val_every_n_epoch": one_of(None, None, None, 2),
        "num_sanity_val_steps": one_of(0, 2),
        "accumulate_grad_batches": one_of(None, None, 2, 3),
        "gradient_clip_val": one_of(None, None, 0.5),
        "reload_dataloaders_every_n_epochs": one_of(None, None, None, 1, 2),
        "log_every_n_steps": one_of(None, None, 2),
    }
    case.trainer = {name: value for name, value in options.items() if value is not None}
    if isinstance(options["val_check_interval"], int) and one_of(False, False, True):
        case.trainer["check_val_every_n_epoch"] = None
    case.checkpoint = {
        **one_of({}, {"dirpath": "saved"}),
        **one_of({}, {}, {"every_n_train_steps": one_of(1, 2, 3)}, {"every_n_epochs": 2}),
        **one_of({}, {"save_last": True}),
        **one_of({}, {"save_top_k": -1}, {"monitor": "loss_step", "save_top_k": 2}),
    }
    _avoid_what_lightning_refuses(case)
    return case


def _avoid_what_lightning_refuses(case):
    if "manual" in case.habits:
        case.schedulers = []
        case.callbacks = [name for name in case.callbacks if name not in ("accumulation schedule", "weight averaging")]
        case.trainer.pop("gradient_clip_val", None)
    if "manual" in case.habits or "accumulation schedule" in case.callbacks:
        case.trainer.pop("accumulate_grad_batches", None)
    if "weight averaging" in case.callbacks:
        case.schedulers = case.schedulers[:1]
