"""How long training waits for one save, by four ways of saving. Usage: autosaves.py [GIGABYTES [SAVES]]"""

import os
import statistics
import sys
import time
from pathlib import Path

from harness import MODES, measure, print_table, spread

# isort: split
import pytorch_lightning as pl
import torch
import torch.distributed.checkpoint as dcp
from lightning_graceful.storage.background import wait_for_background_work
from pytorch_lightning.plugins.io import AsyncCheckpointIO

from support.training import Model, loader, make_trainer

LAYERS = 64
INTERVAL = 0.5
AUTOSAVING = {"PL_GRACEFUL_AUTOSAVE": str(INTERVAL)}


class Autosave(pl.Callback):
    """Times the gaps between steps. Each step lasts until the last save is on disk, so that no save waits for one."""

    environment = AUTOSAVING
    plugin: AsyncCheckpointIO | None = None

    def __init__(self) -> None:
        self.pauses: list[float] = []

    def save(self, trainer: pl.Trainer) -> None:
        """The package saves by itself."""

    def wait(self) -> None:
        wait_for_background_work()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        self.began = time.perf_counter()
        if 1 < trainer.global_step < trainer.max_steps:
            self.save(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step > 1:
            self.pauses.append(time.perf_counter() - self.began)
            self.wait()
            assert any(Path().rglob("*.ckpt")), "nothing was saved"
        if trainer.global_step > 0:
            os.sync()
            time.sleep(INTERVAL)


class Stock(Autosave):
    environment = MODES["stock"]

    def save(self, trainer: pl.Trainer) -> None:
        trainer.save_checkpoint("saved.ckpt")


class LightningAsync(Stock):
    plugin = AsyncCheckpointIO()

    def wait(self) -> None:
        self.plugin._executor.submit(int).result()


class TorchAsync(Stock):
    def save(self, trainer: pl.Trainer) -> None:
        self.future = dcp.async_save(trainer.lightning_module.state_dict(), checkpoint_id="saved.ckpt")

    def wait(self) -> None:
        self.future.result()


WAYS = {
    "Stock's `save_checkpoint`": Stock,
    "Stock with `AsyncCheckpointIO`": LightningAsync,
    "torch's `async_save`, weights only": TorchAsync,
    "An autosave": Autosave,
}


def pauses(model: Model, way: type[Autosave], saves: int) -> list[float]:
    timer = way()
    trainer = make_trainer(timer, max_steps=saves + 2, enable_checkpointing=False, plugins=way.plugin)
    trainer.fit(model, loader(400))
    return timer.pauses


def main(gigabytes: float = 1, saves: float = 5) -> None:
    model = Model()
    layers = (torch.rand(int(gigabytes * 1e9 / 4 / LAYERS)) for _ in range(LAYERS))
    model.frozen = torch.nn.ParameterList(layers).requires_grad_(False)
    times = {name: measure(pauses, model, way, int(saves), env=way.environment) for name, way in WAYS.items()}
    stock = statistics.median(next(iter(times.values())))
    rows = [
        [name, spread(seconds), f"{statistics.median(seconds) / stock:.2f}", f"{seconds[0] / stock:.2f}"]
        for name, seconds in times.items()
    ]
    print_table(f"The pause for a save of {gigabytes:g} GB", ["", "Seconds", "In stock's", "The first save"], rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
