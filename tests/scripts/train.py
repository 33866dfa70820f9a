"""An ordinary script that knows nothing of us. Usage: train.py tqdm|rich [broken]. It waits in its third step."""

import sys
import time
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from torch.utils.data import DataLoader


class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            with open("waiting", "a") as file:
                file.write(".")
            while not Path("go on").exists():
                time.sleep(0.01)
            print("the step is done", flush=True)
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        Path("ended").touch()

    def train_dataloader(self):
        return DataLoader(RandomDataset(32, 64), num_workers=2)


class Broken(pl.Callback):
    def on_exception(self, *args):
        raise OSError("broken hook")


if __name__ == "__main__":
    bar = pl.callbacks.RichProgressBar() if sys.argv[1] == "rich" else pl.callbacks.TQDMProgressBar()
    callbacks = [Broken()] * ("broken" in sys.argv) + [bar]
    pl.Trainer(max_epochs=1, callbacks=callbacks, logger=False, enable_model_summary=False).fit(Model())
