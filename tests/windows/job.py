"""A script as a user of Windows writes it. Its arguments say what else happens."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

readers = []


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index / 32 + torch.rand(4)


def wait_for_the_test():
    Path(f"{os.getpid()}").write_text(f"{os.getpid()}")
    os.replace(f"{os.getpid()}", "waiting")
    while not os.path.exists("go on"):
        time.sleep(0.01)


def press_ctrl_break():
    """Wine 8's console has no such key. Windows delivers it by starting this thread in each process."""
    kernel = ctypes.windll.kernel32
    kernel.CreateThread(None, 0, kernel.CtrlRoutine, signal.CTRL_BREAK_EVENT, 0, None)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        if self.global_step == 5 and "break" in sys.argv:
            press_ctrl_break()
        if self.global_step == 5 and "wait" in sys.argv:
            wait_for_the_test()
        if self.global_step == 5 and "fail" in sys.argv:
            raise ValueError("a bad batch")
        return loss

    def on_train_start(self):
        Path("began").write_text(str(self.global_step))

    def on_train_epoch_end(self):
        if "read" in sys.argv:
            self.trainer.save_checkpoint("export/model.ckpt")
            readers.append(open("export/model.ckpt", "rb"))  # noqa: SIM115

    def on_train_end(self):
        with open("ended", "a") as file:
            print(self.global_step, [value.tolist() for value in self.parameters()], file=file)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ != "__main__" and "slow import" in sys.argv:
    wait_for_the_test()

if __name__ == "__main__":
    pl.seed_everything(0)
    workers = {"num_workers": 2, "persistent_workers": True} if "workers" in sys.argv else {}
    data = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, **workers)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=pl.callbacks.ModelCheckpoint("saved"))
    trainer.fit(Model(), data, ckpt_path="last")
