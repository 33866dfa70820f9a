"""The main job, with nothing but the package installed: Ctrl+C stops a script with workers, which resumes exactly."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


def train(interrupt_at):
    import pytorch_lightning as pl
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return index / 64 + torch.rand(4)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

        def training_step(self, batch):
            if self.global_step == interrupt_at:
                assert os.getpid() == os.getsid(0) > 1
                os.killpg(os.getpid(), signal.SIGINT)
            return self.net(batch).square().mean()

        def on_train_end(self):
            Path("ended").write_text(f"{self.global_step} {[value.tolist() for value in self.parameters()]}")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    pl.seed_everything(0)
    data = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2, multiprocessing_context="fork")
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=pl.callbacks.ModelCheckpoint("saved"), logger=False)
    trainer.fit(Model(), data, ckpt_path="last")


def run(directory, interrupt_at, status):
    command = [sys.executable, os.path.abspath(__file__), str(interrupt_at)]
    job = subprocess.run(command, cwd=directory, capture_output=True, text=True, start_new_session=True, timeout=300)
    assert job.returncode == status and "not exact" not in job.stderr, job.stdout + job.stderr
    return Path(directory, "ended").read_text()


if __name__ == "__main__" and len(sys.argv) > 1:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
    train(int(sys.argv[1]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as stopped:
        assert run(stopped, 20, -signal.SIGINT).startswith("21 ")
        assert run(stopped, -1, 0) == run(whole, -1, 0)
    print("Ctrl+C stopped the script after step 21, its hooks ran, and it resumed exactly.")
