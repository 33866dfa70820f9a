"""A script for ``check``. Each argument adds a trait, and one that starts with ``{`` holds options of the Trainer."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

traits = sys.argv[1:]
if "unified" in traits:
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

# No object of the run refers to it, so a resume cannot know of it.
calls = itertools.count()


def drift(trait):
    return next(calls) / 100 if trait in traits else 0


class Points(Dataset):
    def __len__(self):
        return 1_000_000 if "long" in traits else 24

    def __getitem__(self, index):
        return {"x": torch.randn(3) + drift("batch"), "name": f"point {index}"}


class Online(pl.loggers.CSVLogger):
    def __init__(self):
        Path("online").touch()
        super().__init__("logs")


class Model(pl.LightningModule):
    def __init__(self, rate: float = 0.1):
        super().__init__()
        self.net, self.lr = torch.nn.Linear(3, 1), rate

    def train_dataloader(self):
        return DataLoader(Points(), batch_size=2, shuffle="long" not in traits)

    def val_dataloader(self):
        return DataLoader(Points(), batch_size=2)

    def training_step(self, batch):
        if "fails" in traits:
            raise ValueError("the script's own error")
        return self.net(batch["x"]).square().mean() + drift("loss")

    def validation_step(self, batch):
        self.log("score", self.net(batch["x"]).sum(), batch_size=2)

    def on_after_backward(self):
        self.net.bias.grad += drift("weights")

    def on_load_checkpoint(self, checkpoint):
        assert "fails on resume" not in traits, "cannot load"

    def on_train_epoch_end(self):
        if "files" in traits:
            self.trainer.save_checkpoint("saved/by-hand.ckpt")
            self.logger.experiment["notes"].append("text")
            Path(self.logger.log_dir, "plot.png").touch()

    def on_train_end(self):
        if "exports" in traits:
            assert Path("notes").read_text() == "old", "an earlier life has left its changes"
            torch.save(self.state_dict(), "model.pt")
            with open("notes", "a") as file:
                file.write(" and new")
            shutil.rmtree("adapter")
            os.remove("link")
            Path("download.part").touch()
            os.replace("download.part", "download")
        if "dies" in traits:
            os._exit(1)

    def configure_callbacks(self):
        return [pl.callbacks.ModelCheckpoint("saved", monitor="score", save_last=True)] if "files" in traits else []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def main():
    pl.seed_everything(0) if "unseeded" not in traits else torch.seed()
    options = {"max_epochs": 50, "accelerator": "cpu", "enable_model_summary": False}
    options |= next((json.loads(trait) for trait in traits if trait.startswith("{")), {})
    if "files" in traits:
        logger = Online()
        logger.log_hyperparams({"early": True})
        options |= {"logger": [logger, pl.loggers.CSVLogger("logs")], "default_root_dir": "root"}
        options["profiler"] = pl.profilers.SimpleProfiler("profiles", "fit")
        options["callbacks"] = [pl.callbacks.OnExceptionCheckpoint("saved")]
    trainer, model = pl.Trainer(**options), Model()
    if "tuned" in traits:
        pl.tuner.Tuner(trainer).lr_find(model, num_training=15, max_lr=0.1)
    try:
        if "no fit" not in traits:
            trainer.fit(model, ckpt_path="saved/last.ckpt" if "files" in traits else None)
    finally:
        Path("published").touch()


if __name__ == "__main__" and traits[:1] == ["fit"]:
    from pytorch_lightning.cli import LightningCLI

    LightningCLI(Model, seed_everything_default=0)
elif __name__ == "__main__":
    main()
