"""CPU time and memory of tiny fits around large objects, stock and patched, at one and at ten times the size."""

import argparse
import os
import resource
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from harness import MODES, Fork, print_table, scratch_directory
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import ConcatDataset, DataLoader, Dataset

Fit = Callable[[], None]


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(batch).square().mean()

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


class Holder(Dataset):
    def __init__(self, held: object = None, length: int = 80) -> None:
        self.held, self.length = held, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(4)


def trainer(*callbacks: pl.Callback, **options: object) -> pl.Trainer:
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=list(callbacks), **quiet | {"max_epochs": 2, "limit_train_batches": 20} | options)


def fit_on(dataset: Dataset, workers: int = 0, **options: object) -> Fit:
    return lambda: trainer(**options).fit(Model(), DataLoader(dataset, 4, num_workers=workers))


def with_modules(count: int) -> Model:
    model, lists = Model(), torch.nn.ModuleList
    model.extra = lists(lists(torch.nn.Dropout() for _ in range(100)) for _ in range(count // 100))
    return model


def dicts(times: int) -> Fit:
    def rows() -> list[dict[str, object]]:
        return [{"path": f"{row}.jpg", "label": row, "box": [1.0, 2.0, 3.0, 4.0]} for row in range(200)]

    return fit_on(ConcatDataset([Holder(rows()) for _ in range(200 * times)]))


def tuples(times: int) -> Fit:
    dataset = Holder()
    vars(dataset).update({f"list{each}": [(f"{row}.jpg", row) for row in range(1000)] for each in range(50 * times)})
    return fit_on(dataset, workers=2, enable_checkpointing=False)


def arrays(times: int) -> Fit:
    return fit_on(ConcatDataset([Holder(np.ones(100_000 * times)) for _ in range(200)]))


def modules(times: int) -> Fit:
    model = with_modules(10_000 * times)
    return lambda: trainer().fit(model, DataLoader(Holder(), 4))


def validations(times: int) -> Fit:
    model, loaders = with_modules(1000 * times), (DataLoader(Holder(), 4), DataLoader(Holder(length=4), 4))
    return lambda: trainer(val_check_interval=1).fit(model, *loaders)


def losses(times: int) -> Fit:
    class Keeping(Model):
        def on_train_batch_start(self, *_: object) -> None:
            self.losses = kept

    kept = [torch.rand(()) for _ in range(10_000 * times)]
    return lambda: trainer(max_epochs=10, limit_train_batches=4).fit(Keeping(), DataLoader(Holder(), 4))


def generators(times: int) -> Fit:
    held = [[np.random.default_rng(seed) for seed in range(200)] for _ in range(10 * times)]
    return fit_on(Holder(held, length=800), workers=2, limit_train_batches=200)


def tiny_steps(times: int) -> Fit:
    return fit_on(Holder(length=2000 * times), workers=4, limit_train_batches=1.0)


def make_versions(times: int) -> None:
    trainer(logger=CSVLogger(".")).fit(Model(), DataLoader(Holder(), 4))
    (saved,) = Path("lightning_logs/version_0/checkpoints").iterdir()
    for version in range(1, 1000 * times):
        os.makedirs(directory := f"lightning_logs/version_{version}/checkpoints")
        os.link(saved, f"{directory}/{saved.name}")


def versions(times: int) -> Fit:
    return lambda: trainer(logger=CSVLogger(".")).fit(Model(), DataLoader(Holder(), 4), ckpt_path="last")


def logging_fit(model: Model) -> None:
    saver = ModelCheckpoint("saved", save_last=True)
    trainer(saver, logger=CSVLogger(".", flush_logs_every_n_steps=10**5)).fit(
        model, DataLoader(Holder(), 4), ckpt_path="last"
    )


def make_log(times: int) -> None:
    class Failing(Model):
        def on_train_start(self) -> None:
            for row in range(300_000 * times):
                self.logger.log_metrics({"loss": 0.5}, row)

        def on_train_epoch_start(self) -> None:
            if self.current_epoch:
                raise SystemExit

    with suppress(SystemExit):
        logging_fit(Failing())


def long_log(times: int) -> Fit:
    return lambda: logging_fit(Model())


class Job(NamedTuple):
    title: str
    build: Callable[[int], Fit]
    prepare: Callable[[int], None] | None = None
    """An earlier run, in another process."""


JOBS = {
    "dicts": Job("`ConcatDataset` of 200 parts with 200 dicts each", dicts),
    "tuples": Job("50 lists of 1,000 tuples, two workers, checkpointing off", tuples),
    "arrays": Job("200 arrays, 160 MB in all", arrays),
    "modules": Job("10,000 modules", modules),
    "validations": Job("1,000 modules, a validation after each step", validations),
    "losses": Job("10,000 kept loss tensors, ten saves", losses),
    "generators": Job("2,000 generators, two workers", generators),
    "steps": Job("1,000 tiny steps, four workers", tiny_steps),
    "versions": Job('`"last"` among 1,000 `version_N`', versions, make_versions),
    "log": Job("Resuming a CSV log of 300,000 rows", long_log, make_log),
}


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def cost(job: Job, times: int) -> tuple[float, float]:
    """The CPU seconds of all processes, and the MB by which the main process's peak grows."""
    # Imports and patches are paid for once in a process, whatever the size.
    trainer(max_epochs=1, limit_train_batches=1, default_root_dir="warm").fit(Model(), DataLoader(Holder(), 4))
    fit = job.build(times)
    began, peak = cpu_seconds(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fit()
    return cpu_seconds() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024


def measure(job: Job, times: int, mode: str) -> tuple[float, float]:
    with scratch_directory():
        if job.prepare is not None:
            Fork(job.prepare, times, env=MODES[mode]).result(600)
        return Fork(cost, job, times, env=MODES[mode]).result(600)


def row(job: Job, times: int, rounds: int) -> list[object]:
    results = [{mode: measure(job, times, mode) for mode in MODES} for _ in range(rounds)]
    (stock, stock_mb), (ours, our_mb) = (
        [statistics.median(each[mode][column] for each in results) for column in (0, 1)] for mode in MODES
    )
    is_met = ours <= 1.1 * stock + 0.2 and our_mb <= stock_mb + 32
    return [job.title, times, f"{stock:.2f}", f"{ours:.2f}", f"{our_mb - stock_mb:+.0f}", "yes" if is_met else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = [row(JOBS[name], times, options.rounds) for name in options.jobs for times in options.times]
    header = ["Job", "Times the size", "Stock, CPU s", "Patched, CPU s", "MB more", "Within 1.1 + 0.2 s and 32 MB"]
    print_table("Large objects", header, rows)


if __name__ == "__main__":
    main()
