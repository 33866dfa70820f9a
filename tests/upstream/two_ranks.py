"""Fails in validation on two ranks, under the strategy that the first argument names. Notes each `on_train_end`."""

import sys
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel


class Model(BoringModel):
    always_call_on_train_end = True

    def on_validation_start(self):
        raise ValueError("from the validation")

    def on_train_end(self):
        with Path(f"ended-{self.global_rank}").open("a") as file:
            file.write(f"interrupted={self.trainer.interrupted}\n")
        # Both ranks have failed. Without this, the launcher could end one of them before its hook.
        self.trainer.strategy.barrier()


if __name__ == "__main__":
    Trainer(strategy=sys.argv[1], devices=2, accelerator="cpu", limit_train_batches=2, barebones=True).fit(Model())
