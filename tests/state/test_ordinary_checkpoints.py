"""The checkpoints that Lightning writes anyway resume exactly, or say that they do not."""

import json
import shutil
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint, Timer
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support.jobs import ROOT, in_new_process, output
from support.resumable import Recipe, Scheduled
from support.training import At, Model, Rows, Spy, Stream, loader, make_trainer, raiser, weights

KEY = "lightning_graceful"


def saving(**options):
    return lambda: [ModelCheckpoint("kept", save_top_k=-1, **options)]


def kept():
    return sorted(Path("kept").glob("*.ckpt"), key=lambda path: torch.load(path)["global_step"])


def batches(leg):
    return [event for event in leg.events if event[0] == "batch"]


class Averaging(Scheduled):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[0].bias.data.mul_(0.9 - batch_idx / 100)

    def on_validation_end(self):
        self.net[2].bias.data.add_(not self.trainer.sanity_checking)


class Manual(Model):
    def __init__(self, every=1):
        super().__init__()
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_idx):
        if batch_idx % self.every == 0:
            self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def two_savers(**recipe):
    return Recipe(callbacks=saving(every_n_train_steps=3), **recipe)


RECIPES = {
    "steps": two_savers(options={"val_check_interval": 3}),
    "time": Recipe(callbacks=saving(train_time_interval=timedelta(0))),
    "validation": Recipe(callbacks=saving(every_n_epochs=1, monitor="val_loss"), options={"val_check_interval": 2}),
    "epoch": Recipe(callbacks=saving(monitor="val_loss"), options={"max_epochs": 3}),
    "the module's hooks follow the save": two_savers(model=Averaging),
    "the module's hook follows a validation's": Recipe(
        model=Averaging, callbacks=saving(monitor="val_loss"), options={"val_check_interval": 3}
    ),
    "manual": two_savers(model=Manual),
    "persistent": two_savers(train=lambda: loader(noisy=True, shuffle=True, num_workers=1, persistent_workers=True)),
    "stateful stream": two_savers(train=lambda: StatefulDataLoader(Stream(noisy=True), 4)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.short] * (name == "steps")) for name in RECIPES]
)
@pytest.mark.sampled(every=2)
def test_each_one_resumes_exactly(name):
    recipe = RECIPES[name]
    whole = recipe.run()
    for path in kept()[:-1]:
        resumed = recipe.run(resume=shutil.copy(path, "copy.ckpt"))
        assert not resumed.warnings and resumed.weights == whole.weights, path
        assert resumed.events == whole.events[-len(resumed.events) :]
        assert len(batches(resumed)) == len(batches(whole)) - torch.load(path)["global_step"]


def test_all_else_in_the_file_is_as_in_stock_and_weights_get_nothing():
    def files():
        shutil.rmtree("kept", ignore_errors=True)
        weights_only = ModelCheckpoint("kept", "weights", save_weights_only=True, monitor="val_loss")
        Recipe(callbacks=lambda: [*saving(every_n_train_steps=3)(), weights_only]).run()
        return {path.name: torch.load(path, weights_only=True) for path in Path("kept").iterdir()}

    stock, ours = in_new_process(files, env={"PL_GRACEFUL": "0"}), files()
    added = {name: checkpoint.pop(KEY, None) is not None for name, checkpoint in ours.items()}
    assert added == {"epoch=0-step=3.ckpt": True, "epoch=1-step=6.ckpt": True, "weights.ckpt": False}
    assert str(sorted(ours.items())) == str(sorted(stock.items()))


def test_user_code_sees_the_same_calls_as_in_stock():
    def calls():
        seen = Counter()

        def counted(base, *names):
            def method(name):
                return lambda self, *args: seen.update([name]) or getattr(base, name)(self, *args)

            return type(base.__name__, (base,), {name: method(name) for name in names})

        order = counted(torch.utils.data.RandomSampler, "__len__", "__iter__")(range(16))
        rows = counted(Rows, "__len__", "__getitem__")
        stateful = counted(StatefulDataLoader, "__len__", "state_dict")(rows(), 4)
        spy, model = counted(Spy, "state_dict")(), counted(Model, "state_dict", "on_save_checkpoint")
        model.state_dict = lambda self, **options: seen.update(["weights"]) or Model.state_dict(self, **options)
        trainer = make_trainer(spy, ModelCheckpoint("kept", every_n_train_steps=3), num_sanity_val_steps=1)
        trainer.fit(model(), [DataLoader(rows(), 4, sampler=order), stateful], DataLoader(rows(), 4))
        return seen, spy.calls

    assert in_new_process(calls) == in_new_process(calls, env={"PL_GRACEFUL": "0"})


class ReadsItsBatch(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[0].bias.data.add_(batch.mean() / 99)


class Hoarding(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.first, self.second = torch.rand(200_000), torch.rand(200_000)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (two_savers(model=ReadsItsBatch), "ReadsItsBatch.on_train_batch_end"),
        (two_savers(model=Hoarding), "model.first"),
        (two_savers(model=lambda: Manual(every=2)), "gradients"),
        (
            Recipe(
                callbacks=saving(monitor="val_loss"), options={"val_check_interval": 3, "accumulate_grad_batches": 2}
            ),
            "accumulation",
        ),
    ],
)
def test_where_more_would_be_needed_it_warns_and_goes_on_with_the_right_batch(recipe, reason):
    whole = recipe.run()
    assert torch.load(kept()[0])[KEY]["ranks"][0]["state"].numel() < 1_000_000
    resumed = recipe.run(resume=kept()[0])
    assert len(resumed.warnings) == 1 and reason in resumed.warnings[0]
    assert [event[-1] for event in batches(resumed)][:1] == [event[-1] for event in batches(whole)][3:4]


class SavesByItself(pl.Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *args: trainer.global_step == 6 and trainer.save_checkpoint("own.ckpt"))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_before_backward"])
@pytest.mark.parametrize("by", ["hook", "exception"])
@pytest.mark.sampled(every=2)
def test_one_from_the_middle_of_a_step_goes_on_with_the_right_batch(by, hook):
    def indices(leg):
        return [[row[0] for row in event[-1]] for event in batches(leg)]

    whole = Recipe().run()
    fault = At(hook, raiser(LookupError()), nth=6 + (hook != "on_train_batch_end"))
    with suppress(LookupError):
        Recipe(
            callbacks=lambda: [SavesByItself(hook)] if by == "hook" else [fault, OnExceptionCheckpoint(".", "own")]
        ).run()
    resumed = Recipe().run(resume="own.ckpt")
    assert indices(resumed) == indices(whole)[6:] and len(resumed.warnings) == 1


@pytest.mark.parametrize("why", ["exact_resume is off", "counters were changed", "a limit"])
def test_when_it_is_left_to_lightning(why):
    def resume():
        configure(exact_resume="off" not in why)
        return Recipe(options={"max_steps": 11, "max_epochs": 9}).run(0, "copy.ckpt")

    Recipe(options={"max_steps": 6 if "limit" in why else 4}).run()
    (path,) = Path("saved").iterdir()
    checkpoint = torch.load(path)
    checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"] += "counters" in why
    torch.save(checkpoint, "copy.ckpt")
    stock, ours = in_new_process(resume, env={"PL_GRACEFUL": "0"}), resume()
    assert ours.events == stock.events
    assert (ours.weights, ours.warnings) == (stock.weights, [])
    assert output().count("Lightning's own resume") == 1 and why in output()


def test_with_exact_resume_off_they_get_nothing():
    configure(exact_resume=False)
    two_savers().run()
    assert [KEY in torch.load(path) for path in kept()] == [False, False]


def test_more_epochs_go_on_as_if_they_had_been_planned():
    whole = Recipe(options={"max_epochs": 3}).leg()
    Recipe().run()
    assert Recipe(options={"max_epochs": 3}).run(resume="saved/epoch=1-step=8.ckpt").weights == whole.weights
    assert "Resuming at epoch 1, step 8." in output()


def test_max_time_drops_nothing_and_keeps_the_best_file():
    def run(directory, *callbacks):
        pl.seed_everything(0)
        model, saver = Model(), ModelCheckpoint(directory, monitor="val_loss", mode="max")
        make_trainer(*callbacks, saver).fit(model, loader(shuffle=True), loader(), ckpt_path="last")
        return weights(model), model.trainer.global_step, Path(saver.best_model_path).exists()

    timer, clock = Timer(timedelta(hours=1)), Spy()
    timer.time_elapsed = lambda stage="train": 3600 * (clock.calls["on_train_batch_end"] >= 6)
    assert run("timed", clock, timer)[1] == 6 and Path("timed/interrupted-epoch=1-step=6.ckpt").exists()
    assert run("timed") == run("whole")


@pytest.mark.short
def test_a_stored_checkpoint_of_format_2_resumes():
    """The fixture is this recipe's file of step 6, beside how it ends."""
    path = shutil.copy(ROOT / "tests/fixtures/format-2.ckpt", ".")
    assert torch.load(path, weights_only=True)[KEY]["format"] == 2
    resumed = RECIPES["persistent"].run(resume=path)
    whole = json.loads((ROOT / "tests/fixtures/format-2.json").read_text())
    assert not resumed.warnings
    torch.testing.assert_close([event[-1] for event in batches(resumed)], whole["last batches"], rtol=1e-4, atol=1e-5)


@pytest.mark.short
@pytest.mark.parametrize("options", [{"save_on_train_epoch_end": True}, {"every_n_train_steps": 3}])
def test_on_train_start_sees_the_resumed_run_as_in_stock(options):
    def seen_at_the_start():
        seen = []
        note = At("on_train_start", lambda: seen.extend([trainer.current_epoch, trainer.fit_loop.restarting]))
        trainer = make_trainer(note, max_epochs=3)
        trainer.fit(Model(), loader(), loader(), ckpt_path=kept()[0])
        return seen

    make_trainer(*saving(**options)(), max_epochs=1).fit(Model(), loader(), loader())
    assert in_new_process(seen_at_the_start) == in_new_process(seen_at_the_start, env={"PL_GRACEFUL": "0"})
