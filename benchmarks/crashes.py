"""What SIGKILL or an error costs a run, beside stock Lightning and Hugging Face's Trainer.

Usage: crashes.py [TRIALS]
"""

import os
import random
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness import MODES, measure, print_table, scratch_directory, spread

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# isort: split
import pytorch_lightning as pl
import torch
import transformers
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from support.jobs import Fork, JobFailed, own_group
from support.training import Model, Rows, loader, make_trainer, weights

EPOCHS, EPOCH_STEPS, BATCH, SAVE_STEPS = 2, 30, 4, 7
STEP_SECONDS = 0.002
DATA = {"plain data": {"noisy": False, "workers": 0}, "random augmentation in 2 workers": {"noisy": True, "workers": 2}}
Weights = dict[str, list]
Job = Callable[[Callable[[int], None], bool, int], Weights]
Contenders = dict[str, tuple[Job, dict[str, str]]]


def lightning(on_step: Callable[[int], None], noisy: bool, workers: int, *, has_checkpoints: bool = True) -> Weights:
    pl.seed_everything(0, verbose=False)
    model, callbacks = (
        Model(),
        [pl.callbacks.LambdaCallback(on_before_optimizer_step=lambda trainer, *_: on_step(trainer.global_step))],
    )
    if has_checkpoints:
        callbacks.append(pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=SAVE_STEPS, save_last=True))
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS, enable_checkpointing=has_checkpoints)
    data = loader(EPOCH_STEPS * BATCH, noisy, BATCH, shuffle=True, num_workers=workers)
    trainer.fit(model, data, ckpt_path="last" if has_checkpoints else None)
    return weights(model.net)


class WithLoss(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = Model().net

    def forward(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": Model.loss(self, rows)}


def hugging_face(on_step: Callable[[int], None], noisy: bool, workers: int) -> Weights:
    class EachStep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            on_step(trainer.state.global_step)

    transformers.set_seed(0)
    arguments = TrainingArguments(
        "saved",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=0.01,
        save_steps=SAVE_STEPS,
        dataloader_num_workers=workers,
        remove_unused_columns=False,
        report_to="none",
        use_cpu=True,
    )
    model, data = WithLoss(), Rows(EPOCH_STEPS * BATCH, noisy)
    trainer = Trainer(model, arguments, lambda rows: {"rows": torch.stack(rows)}, data, callbacks=[EachStep()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint("saved") if Path("saved").exists() else None)
    return weights(model.net)


def kill() -> None:
    os.killpg(own_group(), signal.SIGKILL)


def run_out_of_memory() -> None:
    torch.empty(2**60, dtype=torch.uint8)


def life(
    job: Job, data: dict[str, int], failing_step: int | None = None, fault: Callable[[], None] = kill
) -> tuple[Weights, int]:
    """The final weights, and how many steps were done already when this process took over."""
    found = []

    def on_step(done: int) -> None:
        found.append(done)
        time.sleep(STEP_SECONDS)
        if done + 1 == failing_step:
            fault()

    return job(on_step, **data), found[0]


def fail_and_rerun(
    job: Job, env: dict[str, str], data: dict[str, int], step: int, fault: Callable[[], None]
) -> tuple[Weights, int]:
    with scratch_directory():
        first = Fork(life, job, data, step, fault, env=env)
        if fault is kill:
            assert first.wait() == -signal.SIGKILL
        else:
            with suppress(JobFailed):
                first.result()
                sys.exit("The run did not fail.")
        final, kept = Fork(life, job, data, env=env).result()
    return final, step - 1 - kept


def table(title: str, contenders: Contenders, fault: Callable[[], None], trials: int) -> None:
    steps = random.Random(0).sample(range(SAVE_STEPS + 1, EPOCHS * EPOCH_STEPS), trials)
    rows = []
    for name, (job, env) in contenders.items():
        exact, lost = [], []
        for data in DATA.values():
            undisturbed, _ = measure(life, job, data, env=env)
            results = [fail_and_rerun(job, env, data, step, fault) for step in steps]
            exact.append(f"{sum(final == undisturbed for final, _ in results)} of {trials}")
            lost += [count for _, count in results]
        rows.append([name, spread(lost, 0), *exact])
    print_table(title, ["", "Steps lost", *(f"Exact, {name}" for name in DATA)], rows)


def main(trials: int = 8) -> None:
    automatic = {"PL_GRACEFUL_AUTO_RESUME": "1", "PL_GRACEFUL_AUTOSAVE": "20ms"}
    unsaved = partial(lightning, has_checkpoints=False)
    contenders: Contenders = {
        f"Stock, a checkpoint every {SAVE_STEPS} steps": (lightning, MODES["stock"]),
        "Patched, the same script": (lightning, MODES["patched"]),
        f"Hugging Face Trainer {transformers.__version__}, every {SAVE_STEPS} steps": (hugging_face, MODES["stock"]),
    }
    without_checkpoints: Contenders = {
        "Stock, a script without checkpoints": (unsaved, MODES["stock"]),
        "Patched, the same script, `auto_resume` and `autosave=20ms`": (unsaved, automatic),
    }
    table("After an out-of-memory error", contenders, run_out_of_memory, trials)
    table("After SIGKILL", contenders | without_checkpoints, kill, trials)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
