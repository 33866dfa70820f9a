"""A continuation takes the state of its own run and of no other, and destroys nothing."""

import os
import shutil
from functools import partial
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset

from support.scripts import EndsAt, fit, killed_after, life, names
from support.training import Model, Rows, loader, make_trainer, weights

AUTO = {"AUTO_RESUME": 1, "AUTOSAVE": "off"}
HIDDEN = {}


class HiddenFold(Model):
    def train_dataloader(self):
        return fold_loader(HIDDEN["fold"])


class FoldData(pl.LightningDataModule):
    def __init__(self, fold):
        super().__init__()
        self.fold = fold

    def train_dataloader(self):
        return fold_loader(self.fold)


def fold_loader(fold):
    return DataLoader(Subset(Rows(20), [row for row in range(20) if row % 5 != fold]), 4)


def folds(kind, killed=None, skips=True, **options):
    """Returns the step at which each fold began."""
    began = {}
    for fold in range(5):
        if not (skips and Path(f"done {fold}").exists()):
            HIDDEN["fold"] = fold
            if kind == "run_id":
                configure(run_id=f"fold {fold}")
            make = {"loader": fold_loader, "data module": FoldData}.get(kind)
            source = {"data": make(fold)} if make else {"model": HiddenFold, "data": False}
            ending = killed_after(6 if fold == killed else None)
            began[fold] = fit(ending, logger=CSVLogger("logs"), max_epochs=2, **source, **options).began
            Path(f"done {fold}").touch()
    return began


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        pytest.param("loader", {"env": AUTO}, marks=pytest.mark.short),
        ("data module", {"resume": "last"}),
        ("run_id", {"env": AUTO}),
    ],
)
def test_a_script_that_skips_finished_folds_continues_the_right_one(kind, how):
    life(folds, kind, killed=2, **how)
    assert life(folds, kind, **how).result == {2: 4, 3: 0, 4: 0}


def test_folds_that_only_their_position_tells_apart_start_anew_and_say_so():
    life(folds, "hidden", killed=2, env=AUTO)
    second = life(folds, "hidden", env=AUTO)
    assert second.result == {2: 0, 3: 0, 4: 0} and "only its position" in second.said and "ckpt_path=" in second.said


def test_other_data_under_auto_resume_is_another_run_and_its_id_continues_the_old_one():
    life(fit, killed_after(6), data=fold_loader(0), logger=CSVLogger("logs"), env=AUTO)
    second = life(fit, data=fold_loader(1), logger=CSVLogger("logs"), env=AUTO)
    assert second.began == 0 and "differs in the data" in second.said and "PL_GRACEFUL_RESUME=" in second.said


@pytest.mark.parametrize("seeding", [pl.seed_everything, torch.manual_seed])
def test_another_seed_is_another_run_to_auto_resume_and_is_named_by_last(seeding):
    def seeded(seed, *callbacks, **options):
        seeding(seed)
        return fit(*callbacks, seed=None, logger=CSVLogger("logs"), **options)

    whole = life(seeded, 1, argv=["whole.py"])
    life(seeded, 1, EndsAt(6))
    other = life(seeded, 2, env=AUTO)
    assert other.began == 0 and "differs in the seed" in other.said
    life(seeded, 1, EndsAt(7), resume="last")
    resumed = life(seeded, 3, resume="last")
    assert (resumed.began, resumed.weights) == (7, whole.weights) and "seed is not the run's" in resumed.said


class Tunable(Model):
    def __init__(self, rate=0.01, decay=0.0, length=10):
        super().__init__()
        self.rate, self.decay, self.length = rate, decay, length

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate, weight_decay=self.decay)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.length)]


def test_one_line_names_what_the_checkpoint_overrules_in_each_later_life():
    def lines(step, patience=5, **edits):
        callbacks = ModelCheckpoint("ckpt"), EarlyStopping("loss_epoch", patience=patience), EndsAt(step)
        said = life(fit, *callbacks, model=partial(Tunable, **edits), resume="last").said
        return [line for line in said.splitlines() if "overrules" in line]

    assert lines(5) == lines(6) == []
    for step in (7, 9):
        (line,) = lines(step, patience=7, rate=0.5, decay=0.25, length=20)
        assert "patience of EarlyStopping is 7 in the script, and 5 is in use" in line
        assert "weight_decay of Adam is 0.25 in the script, and 0 is in use" in line
        assert "T_max of CosineAnnealingLR is 20 in the script, and 10 is in use" in line
        assert "lr of Adam is 0.5 in the script, and 0.009" in line and "initial_lr" not in line


class Diverging(Model):
    def training_step(self, batch, batch_idx):
        is_poisoned = self.global_step == int(os.environ.get("POISON", -1))
        return super().training_step(batch, batch_idx) * (torch.nan if is_poisoned else 1)


@pytest.mark.parametrize(
    ("ending", "env", "began"),
    [(EndsAt(10), {}, 4), (killed_after(10), {"AUTOSAVE": "0.001ms"}, 5)],
    ids=["stop", "kill"],
)
def test_weights_that_are_not_finite_replace_and_outrank_no_file_of_ours(ending, env, began):
    def diverging(*callbacks):
        saver = ModelCheckpoint("ckpt", monitor="loss_epoch", save_last=True)
        return fit(saver, *callbacks, model=Diverging, resume="last")

    whole = life(fit, enable_checkpointing=False)
    os.environ["POISON"] = "5"
    life(diverging, ending, env=env)
    assert len([name for name in names("ckpt") if name.startswith("autosave")]) <= 2
    del os.environ["POISON"]
    resumed = life(diverging, env=env)
    assert (resumed.began, resumed.weights) == (began, whole.weights) and "weights are not finite" in resumed.said


@pytest.mark.parametrize("directory", ["ckpt", "memory://bucket/ckpt"])
def test_a_named_file_is_never_removed(directory):
    def files():
        return sorted(map(os.path.basename, fsspec.core.url_to_fs(directory)[0].ls(directory, detail=False)))

    with pytest.raises(SystemExit):
        fit(ModelCheckpoint(directory), EndsAt(4))
    with pytest.raises(SystemExit):
        fit(ModelCheckpoint(directory), EndsAt(5), resume=f"{directory}/epoch=0-step=4.ckpt")
    fit(ModelCheckpoint(directory), resume="last")
    assert files() == ["epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt"]


@pytest.mark.parametrize(
    ("attempt", "began"),
    [({"fast_dev_run": True}, 6), ({"max_steps": 2}, 6), ({"max_steps": 7}, 7), ({"max_epochs": 2}, 8)],
)
def test_a_try_with_a_lower_limit_does_not_finish_the_run(attempt, began):
    def saver():
        return ModelCheckpoint("ckpt", save_last=True)

    whole = life(fit, enable_checkpointing=False)
    life(fit, saver(), EndsAt(6))
    life(fit, saver(), resume="last", **attempt)
    resumed = life(fit, saver(), resume="last")
    assert (resumed.began, resumed.weights) == (began, whole.weights)


@pytest.mark.parametrize("has_record", [True, False])
def test_after_a_finished_run_last_is_not_an_older_attempts_stop_file(has_record):
    def tested():
        trainer = make_trainer(ModelCheckpoint("ckpt", save_last=True))
        trainer.test(Model(), loader(), ckpt_path="last", verbose=False)
        return os.path.basename(trainer.ckpt_path)

    life(fit, ModelCheckpoint("ckpt", save_last=True, save_weights_only=True), EndsAt(3))
    if not has_record:
        shutil.rmtree(".lightning_graceful")
    life(fit, ModelCheckpoint("ckpt", save_last=True, save_weights_only=True))
    assert life(tested).result == "last.ckpt"


def test_last_finds_a_finished_runs_file_on_a_remote_store():
    def saver():
        return ModelCheckpoint("memory://bucket/run", save_last=True)

    first, model = fit(saver(), max_epochs=2), Model()
    make_trainer(saver()).validate(model, loader(), ckpt_path="last", verbose=False)
    assert weights(model) == first.weights and fit(saver(), resume="last").began == 8


def test_last_takes_a_full_checkpoint_over_a_later_weights_only_one():
    def savers():
        light = ModelCheckpoint("ckpt", "light", "loss_epoch", save_last=True, save_weights_only=True, save_top_k=-1)
        return ModelCheckpoint("ckpt", save_last=True), light

    life(fit, *savers(), max_epochs=2)
    os.utime("ckpt/last.ckpt", (0, 0))
    assert life(fit, *savers(), resume="last").began == 8


def test_weights_that_are_not_finite_do_not_replace_the_file_that_the_life_began_with():
    life(fit, ModelCheckpoint("ckpt"), killed_after(6), model=Diverging)
    os.environ["POISON"] = "5"
    life(fit, ModelCheckpoint("ckpt"), killed_after(10), model=Diverging, resume="last")
    assert names("ckpt") == ["epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt"]


def test_after_a_finished_fit_last_does_not_make_a_test_load_an_earlier_file():
    model, trainer = Model(), make_trainer(ModelCheckpoint("ckpt", every_n_train_steps=3))
    trainer.fit(model, loader())
    trained = weights(model)
    trainer.test(model, loader(), ckpt_path="last", verbose=False)
    assert weights(model) == trained
