"""What is saved and said after an error, and when nothing is."""

import gc
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure, last_report
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from support.jobs import Fork, output
from support.training import At, Model, Rows, loader, make_trainer, raiser

pytestmark = pytest.mark.short


def files():
    return sorted(path.name for path in Path().rglob("*.ckpt"))


def fail(model, *callbacks, error=ValueError, data=None, directory="saved", ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, ModelCheckpoint(directory), **options)
    with pytest.raises(error):
        trainer.fit(model, data or loader(32), ckpt_path=ckpt_path)
    return last_report(trainer)


def in_step(number, error=None):
    return At("on_before_backward", raiser(error or ValueError()), nth=number)


def resume(model):
    make_trainer(ModelCheckpoint("saved")).fit(model, loader(32), ckpt_path="last")


def test_the_file_is_named_and_the_hooks_see_the_state_as_the_error_left_it():
    error, model, seen = ValueError("boom"), Model(), []
    look = At("on_exception", lambda: seen.append((files(), model.train_mean.update_count)))
    trainer = make_trainer(in_step(4, error), look, ModelCheckpoint("saved"))
    with pytest.raises(ValueError) as caught:
        trainer.fit(model, loader(32))
    assert caught.value is error and error.__context__ is None
    assert seen == [(["interrupted-epoch=0-step=3.ckpt"], 4)]
    assert f"Saved {last_report(trainer).checkpoint}" in output()
    assert torch.load(last_report(trainer).checkpoint, weights_only=True)["global_step"] == 3


def test_a_save_that_fails_leaves_the_exception_alone():
    error = ValueError("boom")
    report = fail(Model(), in_step(4, error), At("on_save_checkpoint", raiser(OSError("disk full"))))
    assert report.checkpoint is None and error.__context__ is None and error.__cause__ is None and not files()
    assert "No checkpoint was saved, since saving failed with OSError: disk full" in output()


class TrialPruned(Exception):
    pass


@pytest.mark.parametrize(("step", "error"), [(1, ValueError), (4, SystemExit), (4, TrialPruned)])
def test_no_file_before_the_first_step_or_for_control_flow(step, error):
    fail(Model(), in_step(step, error()), error=error)
    assert not files() and "checkpoint was saved" not in output()


def test_the_setting_turns_it_off():
    configure(checkpoint=False)
    assert fail(Model(), in_step(4)).checkpoint is None and not files()


class Torn(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.global_step == 10 and 1 / 0)
        return optimizer


@pytest.mark.skipif(not hasattr(ModelCheckpoint(), "save_on_exception"), reason="an older Lightning")
def test_half_a_step_is_never_saved():
    savers = ModelCheckpoint("other", save_on_exception=True, every_n_epochs=9), OnExceptionCheckpoint("other")
    trainer = make_trainer(ModelCheckpoint("saved", monitor="loss"), *savers)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Torn(), loader(32))
    assert files() == ["epoch=0-step=8.ckpt"]
    assert "middle of an optimizer step. The newest checkpoint is " in output() and "step=8.ckpt." in output()


class RawSteps(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers(use_pl_optimizer=batch_idx < 3).step()
        if batch_idx == 3:
            raise ZeroDivisionError


def test_nor_a_step_of_an_optimizer_that_lightning_does_not_see():
    fail(RawSteps(), error=ZeroDivisionError)
    assert not files() and "had begun to change the weights" in output()


class Changes(Model):
    def __init__(self, change):
        super().__init__()
        self.change, self.bank = change, torch.zeros(100_000)
        self.teacher = torch.nn.Linear(4, 4).requires_grad_(False)

    def on_train_batch_end(self, *_):
        if self.global_step == 5 and self.change:
            self.change(self)
            raise ValueError


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.bank[7:8].add_(1), "model.bank could not be put back"),
        (lambda model: model.teacher.weight.data.mul_(0.9), "the weights of model.teacher were changed"),
        (lambda model: setattr(model.net[1], "p", 0.1), "model.net.1.p could not be put back"),
    ],
    ids=["large tensor", "weights", "layer"],
)
def test_what_cannot_be_put_back_is_named(change, named):
    Fork(fail, Changes(change)).result()
    with pytest.warns(UserWarning, match=f"not exact.*{named}"):
        resume(Changes(None))


class Corrupt(Rows):
    def __getitem__(self, index):
        if index == 13:
            raise ValueError("corrupt")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.heavy)])
def test_the_second_time_names_the_batch_and_its_indices(workers):
    def life():
        pl.seed_everything(0)
        fail(Model(), data=DataLoader(Corrupt(32), 4, num_workers=workers), ckpt_path="last")
        return output()

    first, second = Fork(life).result(), Fork(life).result()
    assert "same error again" not in first and files() == ["interrupted-epoch=0-step=3.ckpt"]
    assert "same error again: ValueError at batch 3 of epoch 0" in second and "[12, 13, 14, 15]" in second


def test_a_sweep_of_failing_trials_says_what_they_keep():
    for trial in range(3):
        assert "failed runs" not in output()
        fail(Model(8 + trial), in_step(2), directory=f"trial-{trial}")
    assert "3 failed runs now keep such a checkpoint" in output()


def test_the_note_keeps_nothing_alive_that_the_step_drops():
    class Dropping(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx:
                dropped = [weakref.ref(each) for each in (self.tensor, self.listed[0], self.spare.weight)]
                self.tensor = self.listed = self.spare = None
                gc.collect()
                assert not any(each() is not None for each in dropped)
            self.tensor, self.listed, self.spare = torch.zeros(10), [torch.zeros(100_000)], torch.nn.Linear(2, 2)
            return self.loss(batch)

    make_trainer(ModelCheckpoint("saved"), max_epochs=1).fit(Dropping(), loader())


def test_a_tensor_whose_memory_was_freed_is_not_read():
    class Offloading(Model):
        def on_train_start(self):
            whole = torch.zeros(100_000)
            self.small, self.large = whole[5000:5010], whole[5000:]
            whole.untyped_storage().resize_(0)

    make_trainer(ModelCheckpoint("saved"), max_epochs=1).fit(Offloading(), loader())
