import os
import pickle
import runpy
import sys

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.trainer import call

from support.jobs import SCRIPTS, Fork, exit_as_python, in_new_process, python, signal_self
from support.training import Model, loader, make_trainer, weights

pytestmark = pytest.mark.short


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_an_undisturbed_run_gives_the_same_bits(options):
    def train():
        pl.seed_everything(3)
        model, trainer = Model(), make_trainer(max_epochs=3, num_sanity_val_steps=1)
        trainer.fit(model, loader(noisy=True, shuffle=True, **options), loader(noisy=True, **options))
        seen = weights(model), torch.rand(2).tolist(), [type(callback) for callback in trainer.callbacks]
        return seen, last_report(trainer)

    patched, report = in_new_process(train)
    stock, no_report = in_new_process(train, env={"PL_GRACEFUL": "0"})
    assert patched == stock
    assert (report.reason, report.step, no_report) == ("finished", 12, None)


def test_switched_off_patches_nothing():
    os.environ["PL_GRACEFUL"] = "0"
    stock = call._call_and_handle_interrupt
    make_trainer()
    assert call._call_and_handle_interrupt is stock


def test_both_namespaces_in_one_process():
    import lightning.pytorch

    for namespace in (pl, lightning.pytorch):

        class Interrupted(namespace.LightningModule):
            ends = 0

            def training_step(self, batch):
                signal_self()

            def on_train_end(self):
                self.ends += 1

            def configure_optimizers(self):
                return None

        model, trainer = Interrupted(), namespace.Trainer(max_epochs=1, logger=False)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(model, loader(num_workers=1))
        assert model.ends == 1
        assert [worker.fate for worker in last_report(trainer).workers] == ["left"]


def test_a_trainer_pickles_without_a_trace_of_us():
    trainer = make_trainer()
    trainer.fit(Model(), loader())
    assert b"lightning_graceful" not in pickle.dumps(trainer)


def command():
    sys.argv = ["lightning_graceful"]
    runpy.run_module("lightning_graceful", run_name="__main__")


def test_the_command_says_what_is_active():
    job = Fork(exit_as_python, command, env={"PL_GRACEFUL_RANK_TIMEOUT": "5"})
    assert job.wait() == 0
    assert f"pytorch_lightning {pl.__version__}: active" in job.output
    assert "rank_timeout = 5.0" in job.output
    job = Fork(exit_as_python, command, env={"PL_GRACEFUL_CHECKPOINT": "sometimes"})
    assert job.wait() == 2
    assert "PL_GRACEFUL_CHECKPOINT is 'sometimes'" in job.output


@pytest.mark.heavy
def test_it_works_without_what_windows_lacks():
    job = python(SCRIPTS / "without_posix.py")
    assert job.wait() == 0, job.output
    assert "interrupted" in job.output
