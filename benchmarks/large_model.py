"""How long a stop takes, beside a raw write. Usage: large_model.py [GIGABYTES [ROUNDS]]"""

import os
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import measure, print_table, spread

# isort: split
import pytorch_lightning as pl
import torch

from support.jobs import signal_self
from support.training import At, loader, make_trainer

LAYERS = 64
STOPPED_STEP = 4


class Large(pl.LightningModule):
    """Plain SGD keeps no state, so a checkpoint is as large as the weights."""

    def __init__(self, gigabytes: float) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.rand(int(gigabytes * 1e9 / 4 / LAYERS)) for _ in range(LAYERS))
        self.steps: list[tuple[float, float]] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.began = time.perf_counter()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return sum(layer.mean() for layer in self.layers)

    def on_train_batch_end(self, *_: object) -> None:
        self.steps.append((self.began, time.perf_counter()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Stop(NamedTuple):
    step: float
    whole: float


def raw_write(model: Large) -> float:
    """Where a stop would save: a virtual machine is far slower to give the page cache memory that is new to it."""
    moments = []

    def write() -> None:
        moments.append(time.perf_counter())
        with open("raw", "wb") as file:
            for layer in model.layers:
                file.write(layer.detach().numpy())
            file.flush()
            os.fsync(file.fileno())
        moments.append(time.perf_counter())

    os.sync()  # so that no write pays for the one before
    writer = At("on_train_batch_end", write, STOPPED_STEP)
    make_trainer(writer, max_steps=STOPPED_STEP, enable_checkpointing=False).fit(model, loader(400))
    return moments[1] - moments[0]


def stop(model: Large) -> Stop:
    """The signal comes at the start of a step, which is the longest way to a safe point."""
    trainer = make_trainer(At("on_train_batch_start", signal_self, STOPPED_STEP))
    os.sync()
    with suppress(KeyboardInterrupt):
        trainer.fit(model, loader(400))
    ended, (signalled, stepped) = time.perf_counter(), model.steps[-1]
    assert len(model.steps) == STOPPED_STEP and _saved_bytes() > 4 * sum(map(torch.numel, model.layers))
    return Stop(stepped - signalled, ended - signalled)


def _saved_bytes() -> int:
    return sum(path.stat().st_size for path in Path().rglob("*.ckpt"))


def main(gigabytes: float = 1, rounds: float = 5) -> None:
    model = Large(gigabytes)
    writes, stops = zip(*((measure(raw_write, model), measure(stop, model)) for _ in range(int(rounds))), strict=True)
    times = {
        "A raw write and `fsync`": writes,
        "From Ctrl+C to the end of `fit`": [each.whole for each in stops],
        "The step that it finishes": [each.step for each in stops],
        "The rest: saving and shutting down": [each.whole - each.step for each in stops],
    }
    raw = statistics.median(writes)
    rows = [[name, spread(seconds, 2), f"{statistics.median(seconds) / raw:.2f}"] for name, seconds in times.items()]
    print_table(f"A model of {gigabytes:g} GB", ["", "Seconds", "In raw writes"], rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
