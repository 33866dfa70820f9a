"""What a stopped or failed call leaves: weights, files, the Trainer and the report."""

import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning_graceful import TeardownError, last_report
from pytorch_lightning.callbacks import ModelCheckpoint, ModelPruning, OnExceptionCheckpoint, StochasticWeightAveraging
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.tuner import Tuner

from support.jobs import output, signal_self
from support.training import At, Model, Spy, loader, make_trainer, raiser, weights, workers

pytestmark = pytest.mark.short
needs_averaging = pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="new in Lightning 2.6")


def fail_at(nth, hook="on_train_batch_start"):
    return At(hook, raiser(ValueError("failed")), nth)


@pytest.mark.parametrize("action", [signal_self, raiser(ValueError())], ids=["stop", "error"])
def test_the_same_model_and_trainer_work_after_a_cut_validation(action):
    model, spy = Model(), At("on_validation_batch_end", action, nth=2)
    model.net[1].eval()
    train, val = (loader(num_workers=2, persistent_workers=True) for _ in range(2))
    trainer = make_trainer(spy, inference_mode=False)
    with pytest.raises((KeyboardInterrupt, ValueError)):
        trainer.fit(model, train, val)
    assert model.training and model.net[0].training and not model.net[1].training
    assert not workers() and torch.is_grad_enabled()
    assert trainer.validate(model, val) == make_trainer(inference_mode=False).validate(model, loader())
    assert len(trainer.predict(model, loader())) == 4 and trainer.test(model, loader())
    trainer.fit(model, train, val)
    progress = trainer.fit_loop.epoch_progress.total
    assert progress.ready == progress.completed == 2
    assert last_report(trainer).reason == "finished" and model.calls["on_train_end"] == 2


def test_a_loader_that_fails_to_start_causes_no_teardown_error():
    class Unreadable(torch.utils.data.IterableDataset):
        __iter__ = raiser(FileNotFoundError())

    trainer = make_trainer()
    with pytest.raises(FileNotFoundError):
        trainer.fit(Model(), [loader(num_workers=1), torch.utils.data.DataLoader(Unreadable())])
    assert {step.outcome for step in last_report(trainer).steps} == {"done"} and not workers()
    trainer.fit(Model(), loader())
    assert trainer.global_step == 8


def test_a_failure_keeps_the_last_checkpoint_and_runs_a_subclass():
    class Mine(ModelCheckpoint):
        ended = False

        def on_train_end(self, trainer, pl_module):
            super().on_train_end(trainer, pl_module)
            self.ended = True

    make_trainer(ModelCheckpoint(".", save_last=True), max_epochs=1).fit(Model(), loader())
    good, mine = Path("last.ckpt").read_bytes(), Mine(".", save_last=True)
    with pytest.raises(ValueError):
        make_trainer(mine, fail_at(2)).fit(Model(), loader(), ckpt_path="last.ckpt")
    assert mine.ended and Path("last.ckpt").read_bytes() == good
    assert not Path("last-v1.ckpt").exists()


@pytest.mark.parametrize("name", ["SWA", pytest.param("EMA", marks=needs_averaging)])
def test_averaging_leaves_the_live_weights_after_a_failure(name):
    model, live = Model(), []
    model.net.insert(1, torch.nn.BatchNorm1d(8))
    averaging = StochasticWeightAveraging(0.1, 1) if name == "SWA" else pl.callbacks.EMAWeightAveraging()

    def fail():
        live.append(weights(model))
        raise ValueError

    trainer = make_trainer(At("on_train_epoch_start", fail, nth=3), averaging, max_epochs=2 if name == "SWA" else 3)
    with pytest.raises(ValueError):
        trainer.fit(model, loader())
    assert weights(model) == live[0]
    assert trainer.max_epochs == (2 if name == "SWA" else 3)


def test_pruning_keeps_its_masks_after_a_failure():
    model = Model()
    with pytest.raises(ValueError):
        make_trainer(ModelPruning("l1_unstructured", [(model.net[0], "weight")], amount=0.5), fail_at(6)).fit(
            model, loader()
        )
    assert hasattr(model.net[0], "weight_mask")


@needs_averaging
def test_averaged_weights_are_swapped_back_before_anything_is_saved():
    model, raw = Model(), []
    note = At("on_validation_start", lambda: raw.append(weights(model)))
    trainer = make_trainer(note, pl.callbacks.EMAWeightAveraging(), At("on_validation_batch_end", signal_self))
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        trainer.fit(model, loader(), loader())
    assert weights(model) == raw[0]
    saved = torch.load(last_report(trainer).checkpoint)["current_model_state"]
    assert {name: value.tolist() for name, value in saved.items()} == raw[0]


@pytest.mark.parametrize("profiler", [SimpleProfiler, AdvancedProfiler, PyTorchProfiler])
@pytest.mark.fault("No such file or directory: .fit-profile.txt")
def test_the_profiler_writes_what_it_has(profiler):
    with pytest.raises(ValueError):
        make_trainer(fail_at(8), profiler=profiler(".", "profile")).fit(Model(), loader())
    assert "Profiler Report" in Path("fit-profile.txt").read_text()


@pytest.mark.fault("assert 0 == 6")
def test_a_failed_restart_keeps_the_on_exception_checkpoint():
    with pytest.raises(ValueError):
        make_trainer(OnExceptionCheckpoint("."), fail_at(7)).fit(Model(), loader())
    with pytest.raises(ValueError):
        make_trainer(OnExceptionCheckpoint("."), fail_at(1, "setup")).fit(Model(), loader())
    assert torch.load("on_exception.ckpt")["global_step"] == 6


class Tunable(Model):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size, self.steps, self.stop_at = 0.01, 5, 0, 4

    def training_step(self, batch, batch_idx):
        self.steps += 1
        if self.steps == self.stop_at:
            signal_self()
        return super().training_step(batch, batch_idx)

    def val_dataloader(self):
        return loader()

    def train_dataloader(self):
        return loader(64, batch_size=self.batch_size, num_workers=1)


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_stopped_search_gives_the_trainer_back(search):
    model, trainer = Tunable(), make_trainer(Spy(), logger=CSVLogger("logs"), enable_progress_bar=True)
    before = weights(model), list(trainer.callbacks), trainer.loggers
    with pytest.raises(KeyboardInterrupt):
        getattr(Tuner(trainer), search)(model)
    assert (weights(model), trainer.callbacks, trainer.loggers) == before
    assert (model.steps, model.batch_size, trainer.max_steps, trainer.global_step) == (4, 5, -1, 0)
    assert model.calls["on_train_start"] > 0 and model.calls["on_train_end"] == model.calls["on_train_start"]
    assert not workers() and not list(Path().rglob("*.ckpt")) and trainer.progress_bar_callback.is_enabled
    trainer.fit(model)
    assert trainer.global_step == 26


def test_an_undisturbed_search_is_as_before():
    model, trainer = Tunable(), make_trainer()
    model.stop_at = None
    assert Tuner(trainer).lr_find(model, num_training=15).results["lr"]
    assert last_report(trainer).reason == "finished"
    trainer.fit(model)
    assert trainer.global_step == 26


def test_the_report_on_disk_is_plain_text():
    text = "!!python/object/apply:os.getcwd []\n- ünï: \x00"
    trainer = make_trainer(At("on_train_batch_end", raiser(ValueError(text)), nth=2), logger=CSVLogger("logs"))
    with pytest.raises(ValueError):
        trainer.fit(Model(), loader(num_workers=1))
    stored = yaml.safe_load(Path(trainer.logger.log_dir, "shutdown.yaml").read_text())
    assert (stored["format"], stored["reason"], stored["step"]) == (2, "failed", 2)
    assert stored["exception"] == f"ValueError: {text}"
    assert stored["workers_left_in_time"] is True and len(stored["workers"]) == 1
    assert [step["name"] for step in stored["steps"]] == [step.name for step in last_report(trainer).steps[:-1]]


def test_no_report_without_a_logger_or_after_success():
    with pytest.raises(ValueError):
        make_trainer(fail_at(2)).fit(Model(), loader())
    make_trainer(logger=CSVLogger("logs")).fit(Model(), loader())
    assert not list(Path().rglob("shutdown.yaml"))


def test_a_report_that_cannot_be_written_is_a_teardown_error():
    trainer = make_trainer(fail_at(2), logger=CSVLogger("logs", version=0))
    os.makedirs("logs/lightning_logs/version_0/shutdown.yaml")
    with pytest.raises(ValueError) as caught:
        trainer.fit(Model(), loader())
    assert isinstance(caught.value.__context__, TeardownError) and caught.value.__context__.step == "write report"
    assert "shutdown.yaml" in output()
