"""A script as a user of Windows writes it. Its argument says what happens in step 5."""

import os
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index / 32 + torch.rand(4)


def wait_for_the_test():
    Path("waiting").touch()
    while not os.path.exists("go on"):
        time.sleep(0.01)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        if self.global_step == 5 and "wait" in sys.argv:
            wait_for_the_test()
        if self.global_step == 5 and "fail" in sys.argv:
            raise ValueError("a bad batch")
        return loss

    def on_train_start(self):
        Path("began").write_text(str(self.global_step))

    def on_train_end(self):
        with open("ended", "a") as file:
            print(self.global_step, [value.tolist() for value in self.parameters()], file=file)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    data = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=pl.callbacks.ModelCheckpoint("saved"))
    trainer.fit(Model(), data, ckpt_path="last")
