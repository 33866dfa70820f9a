"""A job for a real scheduler. It pauses inside each step that a file `pause-STEP` names, until that is gone."""

import json
import os
import sys
import time
from pathlib import Path

from support.quick_import import quick_import

quick_import("pytorch_lightning", "torch._dynamo")

import pytorch_lightning as pl  # noqa: E402

from support.training import Model, loader, make_trainer, weights  # noqa: E402


class Pausing(pl.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        if trainer.is_global_zero:
            name, pause = os.environ.get("SLURM_ARRAY_TASK_ID", ""), Path(f"pause-{trainer.global_step}")
            with open(f"steps{name}", "a") as file:
                print(trainer.global_step, file=file)
            while pause.exists():
                time.sleep(0.01)


class Training:
    def __call__(self, ckpt_path=None, logger=False):
        name = os.environ.get("SLURM_ARRAY_TASK_ID", "")
        pl.seed_everything(int(name or 0))
        model, tasks = Model(), int(os.environ.get("SLURM_NTASKS") or os.environ.get("WORLD_SIZE", 1))
        trainer = make_trainer(Pausing(), devices=tasks, max_epochs=3, logger=logger, log_every_n_steps=1)
        trainer.fit(model, loader(16 * tasks, noisy=True, shuffle=True, num_workers=1), ckpt_path=ckpt_path)
        if trainer.is_global_zero:
            Path(f"weights{name}").write_text(json.dumps(weights(model)))
        return "trained"


class Requeueable(Training):
    def checkpoint(self, *args, **kwargs):
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *args, **kwargs)


class Unwilling(Training):
    def checkpoint(self):
        return None


if __name__ == "__main__":
    Training()(*sys.argv[1:], logger=True)
