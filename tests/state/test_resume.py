import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure
from pytorch_lightning.callbacks import EarlyStopping, GradientAccumulationScheduler, StochasticWeightAveraging
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from support.jobs import ROOT, in_new_process, output, signal_group, signal_self, wait_for
from support.resumable import Recipe, Scheduled, after_batch, assert_same
from support.training import At, Batches, Model, Rows, Stream, is_waiting_for_a_batch, loader, make_trainer, weights


def noisy(length=16, **options):
    return lambda: loader(length, noisy=True, shuffle=True, **options)


def stream(kind=Stream, of=DataLoader, **options):
    return lambda: of(kind(16, noisy=True), 4, **options)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        info = get_worker_info()
        share = range(len(self.rows)) if info is None else range(info.id, len(self.rows), info.num_workers)
        while self.position < len(share):
            self.position += 1
            yield self.rows[share[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnGenerators(Rows):
    def __init__(self):
        super().__init__()
        self.numpy, self.python = np.random.default_rng(np.random.randint(99)), random.Random(random.random())

    def __getitem__(self, index):
        return torch.tensor([index, self.numpy.normal(), self.python.random(), 0], dtype=torch.float32)


class RarelyNoisy(Rows):
    """Most batches leave a worker's generators as they were, and some take only a spare Gaussian."""

    def __getitem__(self, index):
        draws = {0: lambda: torch.randn(1).item(), 5: np.random.normal, 10: lambda: random.gauss(0, 1)}
        return torch.tensor([index, draws.get(index % 13, float)(), 1, 0], dtype=torch.float32)


class ManualAccumulation(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class OwnFetching(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])


class Reloading(Scheduled):
    def train_dataloader(self):
        return loader(12 + 4 * self.current_epoch, noisy=True, shuffle=True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


class Unfreezing(Model):
    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.net[1].eval()


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
RECIPES = {
    "plain": Recipe(),
    "workers": Recipe(noisy(20, num_workers=3), noisy(8, num_workers=1)),
    "persistent": Recipe(noisy(20, **PERSISTENT), noisy(8, **PERSISTENT)),
    "persistent, limited": Recipe(
        noisy(64, **PERSISTENT), noisy(64, **PERSISTENT), options={"limit_train_batches": 3, "limit_val_batches": 2}
    ),
    "accumulation": Recipe(noisy(28), options={"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "max_steps": Recipe(options={"max_steps": 6, "val_check_interval": 3, "check_val_every_n_epoch": None}),
    "rare validation": Recipe(
        validation=noisy(8, **PERSISTENT),
        options={"max_epochs": 4, "check_val_every_n_epoch": 2, "limit_train_batches": 2},
    ),
    "early stopping": Recipe(
        callbacks=lambda: [EarlyStopping("val_loss", min_delta=99, patience=2)],
        options={"max_epochs": 9, "val_check_interval": 3},
    ),
    "several loaders": Recipe(lambda: [noisy(20)(), noisy(8, num_workers=1)()], lambda: [noisy(8)(), noisy(4)()]),
    "max_size": Recipe(lambda: CombinedLoader([noisy()(), noisy(8, **PERSISTENT)()], "max_size")),
    "map and stream": Recipe(lambda: [noisy(8)(), stream()()]),
    "own generator": Recipe(lambda: noisy(generator=torch.Generator().manual_seed(random.getrandbits(9)))()),
    "dataset's generators": Recipe(lambda: DataLoader(OwnGenerators(), 4, shuffle=True)),
    "dataset's generators in workers": Recipe(lambda: DataLoader(OwnGenerators(), 4, num_workers=2)),
    "rare draws in workers": Recipe(
        lambda: DataLoader(RarelyNoisy(56), 4, **PERSISTENT), options={"limit_val_batches": 0}
    ),
    "weighted": Recipe(lambda: loader(noisy=True, sampler=WeightedRandomSampler(range(1, 17), 16))),
    "stream": Recipe(stream()),
    "sized stream": Recipe(stream(SizedStream)),
    "stream, workers": Recipe(stream(num_workers=2)),
    "stream, persistent": Recipe(stream(**PERSISTENT)),
    "no DataLoader": Recipe(lambda: Batches(loader())),
    "stateful": Recipe(lambda: StatefulDataLoader(Rows(noisy=True), 4, shuffle=True)),
    "stateful, workers": Recipe(lambda: StatefulDataLoader(Rows(20, noisy=True), 4, shuffle=True, num_workers=2)),
    "stateful, persistent": Recipe(lambda: StatefulDataLoader(Rows(20, noisy=True), 4, shuffle=True, **PERSISTENT)),
    "stateful stream": Recipe(stream(StatefulStream, StatefulDataLoader)),
    "stateful stream, persistent": Recipe(stream(StatefulStream, StatefulDataLoader, **PERSISTENT)),
    "manual": Recipe(model=ManualAccumulation),
    "reloaded": Recipe(lambda: None, model=Reloading, options={"reload_dataloaders_every_n_epochs": 1}),
    "unfreezing": Recipe(model=Unfreezing),
    "accumulation schedule": Recipe(callbacks=lambda: [GradientAccumulationScheduler({1: 2})]),
    "SWA": Recipe(model=Model, callbacks=lambda: [StochasticWeightAveraging(0.05, 2)], options={"max_epochs": 3}),
    "progress bar": Recipe(options={"enable_progress_bar": True}),
}
if "state_dict" not in vars(torch.optim.swa_utils.SWALR):
    del RECIPES["SWA"]  # this torch puts a method into the scheduler's state, which `weights_only=True` refuses
if hasattr(pl.callbacks, "EMAWeightAveraging"):
    RECIPES["EMA"] = Recipe(callbacks=lambda: [pl.callbacks.EMAWeightAveraging(decay=0.5)])


def stop_everywhere(recipe, whole, in_new_processes=False):
    """One run that is stopped at each place in turn, and resumed each time with new objects and another seed."""
    legs, used, leg = [], set(whole.places[:1]), recipe.leg if in_new_processes else recipe.run
    while not legs or legs[-1].checkpoint:
        legs.append(leg(len(legs), legs[-1].checkpoint if legs else None, lambda place: place not in used))
        used.add(legs[-1].stopped_at)
    return legs


@pytest.mark.fault
@pytest.mark.short
@pytest.mark.heavy
def test_a_stop_at_every_safe_point_in_turn():
    recipe = Recipe(options={"val_check_interval": 2})
    whole = recipe.leg()
    assert len(whole.places) == 20
    for place in whole.places[1:-2]:  # before them there is no step, and after them no safe point
        stopped = recipe.run(stop=place.__eq__)
        assert stopped.checkpoint, place
        assert_same([stopped, recipe.run(seed=1, resume=stopped.checkpoint)], whole)


FURTHER = ["rare draws in workers", "persistent, limited", "stream, persistent", "stateful, persistent", "max_size"]
FURTHER += ["several loaders", "stateful stream, persistent", "rare validation", "dataset's generators"]
MARKS = dict.fromkeys(["accumulation", "stream, workers"], pytest.mark.short) | dict.fromkeys(
    FURTHER, pytest.mark.heavy
)


@pytest.mark.fault
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in RECIPES])
@pytest.mark.sampled(every=3)
def test_a_run_that_is_stopped_again_and_again(name):
    whole = RECIPES[name].leg()
    legs = stop_everywhere(RECIPES[name], whole, in_new_processes=name == "plain")
    assert len(legs) > 6
    assert_same(legs, whole)


def test_steps_that_fetch_for_themselves():
    recipe = Recipe(noisy(24), model=OwnFetching, options={"limit_val_batches": 0})
    whole = recipe.leg()
    assert_same(stop_everywhere(recipe, whole), whole)


@pytest.mark.heavy
def test_spawned_workers():
    recipe = Recipe(noisy(num_workers=1, multiprocessing_context="spawn"), options={"max_epochs": 1})
    stopped = recipe.leg(stop=after_batch(1))
    whole = Recipe(noisy(num_workers=1), options={"max_epochs": 1}).leg()
    assert_same([stopped, recipe.leg(seed=1, resume=stopped.checkpoint)], whole)


class Gated(Rows):
    """While the file ``closed`` exists, the nth row that a worker loads never comes."""

    loaded = 0

    def __init__(self, nth):
        super().__init__(noisy=True)
        self.nth = nth

    def __getitem__(self, index):
        self.loaded += 1
        if self.loaded == self.nth and Path("closed").exists():
            Path("reached").touch()
            threading.Event().wait()
        return super().__getitem__(index)


class GatedStream(Stream):
    def __init__(self, nth):
        self.rows = Gated(nth)


@pytest.mark.fault
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(lambda: DataLoader(Gated(9), 4, shuffle=True, num_workers=1)),
        Recipe(lambda: DataLoader(Gated(13), 4, shuffle=True, num_workers=1), options={"accumulate_grad_batches": 2}),
        Recipe(lambda: [noisy()(), DataLoader(Gated(9), 4, num_workers=1)]),
        Recipe(lambda: DataLoader(GatedStream(13), 4, num_workers=1)),
        Recipe(lambda: DataLoader(GatedStream(17), 4, num_workers=1, persistent_workers=True)),
        Recipe(
            validation=lambda: DataLoader(Gated(21), 4, num_workers=1, persistent_workers=True),
            options={"num_sanity_val_steps": 0},
        ),
    ],
    ids=["batch", "accumulation", "second loader", "prefetch", "start of an epoch", "validation"],
)
@pytest.mark.sampled(every=3)
def test_a_stop_while_waiting_for_a_stuck_worker(recipe):
    def stuck_run():
        def is_waiting():
            return Path("reached").exists() and is_waiting_for_a_batch()

        threading.Thread(target=lambda: (wait_for(is_waiting), signal_group(signal.SIGINT)), daemon=True).start()
        return recipe.run(0, None, lambda place: False)

    configure(worker_timeout=0.2)
    whole = recipe.leg()
    Path("closed").touch()
    stopped = in_new_process(stuck_run)
    Path("closed").unlink()
    assert stopped.checkpoint
    assert_same([stopped, recipe.leg(seed=1, resume=stopped.checkpoint)], whole)


@pytest.mark.parametrize("fork", [3, 5, 7], ids=["validation", "training", "later validation"])
@pytest.mark.sampled(every=2)
@pytest.mark.forks
def test_a_stop_while_workers_are_started(fork):
    def interrupted_run():
        forks = itertools.count(1)
        os.register_at_fork(after_in_parent=lambda: next(forks) == fork and signal_self())
        return recipe.run(0, None, lambda place: False)

    recipe = Recipe(noisy(num_workers=2), noisy(8, num_workers=2), options={"num_sanity_val_steps": 0})
    stopped = in_new_process(interrupted_run)
    assert_same([stopped, recipe.leg(seed=1, resume=stopped.checkpoint)], recipe.leg())


def test_the_same_trainer_resumes_in_the_same_process():
    def train(*callbacks):
        pl.seed_everything(0)
        model, trainer, data = Model(), make_trainer(*callbacks), noisy(**PERSISTENT)()
        try:
            trainer.fit(model, data, loader())
        except KeyboardInterrupt:
            trainer.fit(model, data, loader(), ckpt_path="last")
        return weights(model)

    assert train(At("on_validation_batch_end", signal_self, nth=6)) == train()


class Counted(Rows):
    def __init__(self, length):
        super().__init__(length)
        self.loads = multiprocessing.Array("i", length)

    def __getitem__(self, index):
        self.loads[index] += 1
        return super().__getitem__(index)


@pytest.mark.short
@pytest.mark.fault
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.sampled(every=3)
def test_no_consumed_sample_is_loaded_again(count, kind):
    for batch in (10, 100):
        rows = Counted(batch + 5)
        recipe = Recipe(lambda rows=rows: kind(rows, shuffle=True, num_workers=count), options={"max_epochs": 1})
        stopped = recipe.leg(stop=after_batch(batch - 1))
        used = {event[-1][0][0] for event in stopped.events if event[0] == "batch"}
        rows.loads[:] = [0] * len(rows)
        recipe.leg(seed=1, resume=stopped.checkpoint)
        assert len(used) == batch and rows.loads[:] == [index not in used for index in range(len(rows))]


class LazySampler(Sampler):
    def __len__(self):
        return 16

    def __iter__(self):
        left = list(range(16))
        while left:
            yield left.pop(torch.randint(len(left), ()))


class Changing(Stream):
    def __iter__(self):
        return (row + os.getpid() for row in super().__iter__())


@pytest.mark.parametrize(
    ("before", "after", "reason", "rows_left"),
    [
        (noisy(32, num_workers=2), noisy(32, num_workers=1), "number of workers was 2 and is now 1", 16),
        (noisy(32), noisy(32, batch_size=8), "batch size was 4 and is now 8", 16),
        (noisy(32), noisy(40), "dataset length was 32 and is now 40", 24),
        (noisy(32), noisy(8), "dataset length was 32 and is now 8", 4),
        (noisy(32), lambda: [noisy(8)(), noisy(8)()], "number of train loaders was 1 and is now 2", 16),
        (lambda: loader(batch_size=2, sampler=LazySampler()), None, "another order", 8),
        (lambda: DataLoader(Changing(32), 4), None, "none is skipped", 32),
    ],
    ids=["workers", "batch size", "longer", "shorter", "loaders", "lazy sampler", "changed stream"],
)
def test_an_inexact_resume_warns_once_and_goes_on(before, after, reason, rows_left):
    stopped = Recipe(before, options={"max_epochs": 1}).leg(stop=after_batch(3))
    resumed = Recipe(after or before, options={"max_epochs": 1}).leg(seed=1, resume=stopped.checkpoint)
    assert len(resumed.warnings) == 1 and reason in resumed.warnings[0]
    rows = [[row[0] for event in leg.events if event[0] == "batch" for row in event[-1]] for leg in (stopped, resumed)]
    assert len(rows[1]) == rows_left
    assert [event[0] for event in resumed.events[-2:]] == ["validation", "epoch end"]
    if "workers" in reason or "batch size" in reason:
        assert sorted(rows[0] + rows[1]) == list(range(32))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda state: state.update(format=4), "has format 4"),
        (lambda state: state["ranks"][0].pop("state"), "damaged"),
        (lambda state: state["ranks"][0]["state"][99:103].zero_(), "checksum"),
        (dict.clear, "no format version"),
    ],
)
def test_unusable_state_is_named(damage, reason):
    path = Recipe().leg(stop=after_batch(1)).checkpoint
    checkpoint = torch.load(path)
    damage(checkpoint["lightning_graceful"])
    torch.save(checkpoint, path)
    resumed = Recipe().leg(resume=path)
    assert len(resumed.warnings) == 1 and reason in resumed.warnings[0] and resumed.events


def test_a_replay_shows_a_bar_and_can_be_stopped():
    class Interrupting(Stream):
        def __iter__(self):
            signal_self()
            return super().__iter__()

    options = {"enable_progress_bar": True}
    path = Recipe(stream(), options=options).leg(stop=after_batch(1)).checkpoint
    again = Recipe(stream(Interrupting), options=options).run(1, path, lambda place: False)
    assert (again.events, again.checkpoint) == ([], path) and Path(path).exists()
    assert "Replaying to the stop" in output()


@pytest.mark.short
def test_a_stored_checkpoint_of_format_1_resumes():
    """The fixture is this recipe, stopped by ``after_batch(6)`` at seed 0, beside how it ends if nobody stops it."""
    recipe = RECIPES["persistent"]
    path = shutil.copy(ROOT / "tests/fixtures/format-1.ckpt", ".")
    assert torch.load(path, weights_only=True)["lightning_graceful"]["format"] == 1
    resumed, whole = recipe.leg(seed=1, resume=path), json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    assert not resumed.warnings
    # Another processor may round differently.
    batches = [event[-1] for event in resumed.events if event[0] == "batch"]
    torch.testing.assert_close(batches, whole["last batches"], rtol=1e-4, atol=1e-5)
    if torch.__version__.startswith("2.13."):  # the version that wrote it; others compute other numbers
        torch.testing.assert_close(resumed.weights, whole["weights"], rtol=1e-4, atol=1e-5)
