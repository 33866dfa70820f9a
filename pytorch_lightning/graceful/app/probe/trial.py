"""A process that stops a tiny run at each kind of place, resumes it, and compares it with one that nobody stops."""

import faulthandler
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch.utils.data import DataLoader, TensorDataset

from ...base.log import debug
from ...base.settings import configure
from ...lightning.internals.namespace import Namespace
from ..layers import apply_layers
from ..patch import EXACT_RESUME
from .verdict import EXACT, NOT_EXACT, TRIAL_SECONDS

LIGHTNING = Namespace(*sys.argv[1:3])
if TYPE_CHECKING:
    import pytorch_lightning as pl
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment
else:
    pl, LightningEnvironment = LIGHTNING.pl, LIGHTNING.get("fabric.plugins.environments:LightningEnvironment")

# Each life ends in the nth call of a hook: in an accumulation, a validation, at an epoch's end, and by an error.
_ENDINGS = [
    ("on_train_batch_end", 1),
    ("on_validation_batch_start", 2),
    ("on_train_epoch_end", 1),
    ("on_train_batch_end", 2),
    ("on_before_backward", 3),
]


class Failure(Exception):
    pass


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.validations = 0

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.layers(batch[0]).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("validation", self.layers(batch[0]).mean())

    def on_validation_end(self) -> None:
        self.validations += 1

    def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[torch.optim.lr_scheduler.StepLR]]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def _ending(hook: str, nth: int) -> "pl.Callback":
    calls = iter(range(1, sys.maxsize))

    def end(*_: object) -> None:
        if next(calls) == nth:
            if hook == "on_before_backward":
                raise Failure
            signal.raise_signal(signal.SIGINT)

    return pl.callbacks.LambdaCallback(**{hook: end})


def _life(directory: str, *callbacks: "pl.Callback") -> object:
    """Returns what the run has come to."""
    torch.manual_seed(0)
    model, data = Model(), TensorDataset(torch.arange(24.0).view(12, 2) / 24)
    trainer = pl.Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],
        callbacks=[*callbacks, pl.callbacks.ModelCheckpoint(directory)],
        logger=False,
        enable_progress_bar=False,
        max_epochs=3,
        accumulate_grad_batches=2,
        val_check_interval=4,
        num_sanity_val_steps=0,
    )
    trainer.fit(model, DataLoader(data, 2, shuffle=True), DataLoader(data, 4), ckpt_path="last")
    values = {**model.state_dict(), **trainer.callback_metrics}
    return trainer.global_step, model.validations, {name: value.tolist() for name, value in values.items()}


def _resumes_exactly(scratch: str) -> bool:
    if EXACT_RESUME in apply_layers(LIGHTNING, is_on_trial=True):
        return False
    configure(state_dir=f"{scratch}/state")
    undisturbed = _life(f"{scratch}/undisturbed")
    for hook, nth in _ENDINGS:
        with suppress(KeyboardInterrupt, Failure):
            _life(f"{scratch}/stopped", _ending(hook, nth))
            return False
    # A run that starts anew each time comes to the same result too.
    starts: list[int] = []
    start = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: starts.append(trainer.global_step))
    return _life(f"{scratch}/stopped", start) == undisturbed and starts != [0]


def main() -> int:
    faulthandler.dump_traceback_later(TRIAL_SECONDS, exit=True)  # whoever waits for it may be killed
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return EXACT if _resumes_exactly(scratch) else NOT_EXACT
        except OSError:
            raise  # the machine's fault, and no verdict
        except Exception as error:
            debug("The trial has failed.", error)
            traceback.print_exc()
            return NOT_EXACT


if __name__ == "__main__":
    sys.exit(main())
