"""LightningCLI refuses to start in a log directory that has a ``config.yaml``, as a continued run's has."""

import os
import signal
import sys

import pytest
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI

from support.cases import Case, Model
from support.jobs import Fork


class Plain(Model):
    def __init__(self):
        super().__init__(Case())


class Ends(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 6 and "SIGNAL" in os.environ:
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])


def command(*arguments):
    sys.argv = ["train.py", "fit", "--trainer.max_epochs=2", "--seed_everything=0", *arguments]
    cli = LightningCLI(Plain, trainer_defaults={"callbacks": [Ends()], "accelerator": "cpu"})
    return cli.trainer.ckpt_path, [weight.tolist() for weight in cli.model.parameters()]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.sampled(every=3)
def test_the_same_command_goes_on_in_the_same_version(name, is_automatic):
    _, expected = Fork(command, "--trainer.default_root_dir=stock", env={"PL_GRACEFUL": "0"}).result()
    os.environ["PL_GRACEFUL_AUTO_RESUME"] = str(is_automatic)
    arguments = [] if is_automatic else ["--ckpt_path=last"]
    Fork(command, *arguments, env={"SIGNAL": name}).wait()
    source, weights = Fork(command, *arguments).result()
    assert source and weights == expected and os.listdir("lightning_logs") == ["version_0"]
