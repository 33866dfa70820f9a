"""An ordinary Lightning script. Press Ctrl+C or kill it at any moment, then run it again to resume.

Usage: train.py [DIRECTORY]
With OUT_OF_MEMORY_AT=STEP in the environment, that step asks for more memory than there is.
"""

import os
import sys
import zlib

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset


class NoisySpiral(Dataset):
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        arm, radius = index % 2, torch.tensor(index / len(self))
        angle = 6 * radius + torch.pi * arm
        return radius * torch.stack([angle.cos(), angle.sin()]) + 0.02 * torch.randn(2), arm


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 2)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, arms = batch
        loss = torch.nn.functional.cross_entropy(self.net(points), arms)
        if os.environ.get("OUT_OF_MEMORY_AT") == str(self.global_step):
            torch.empty(2**60, dtype=torch.uint8)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_start(self) -> None:
        print(f"on_train_start at step {self.global_step}")

    def on_train_end(self) -> None:
        print(f"on_train_end at step {self.global_step}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    model = Classifier()
    saver = pl.callbacks.ModelCheckpoint(sys.argv[1] if len(sys.argv) > 1 else "build/example", save_last=True)
    trainer = pl.Trainer(max_epochs=5, callbacks=[saver], logger=False, accelerator="cpu")
    trainer.fit(model, DataLoader(NoisySpiral(), batch_size=16, shuffle=True, num_workers=4), ckpt_path="last")
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    print(f"weights {zlib.crc32(weights.detach().numpy().tobytes()):08x}")
