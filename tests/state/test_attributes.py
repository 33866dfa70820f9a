"""Scripts stay as they are: what they keep in plain attributes comes back, and what must not does not."""

import os
import random
import time
from collections import defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import ConcatDataset, DataLoader

from support.marks import heavy
from support.resumable import Recipe, Scheduled, after_batch, assert_same
from support.training import Model, Rows

Output = namedtuple("Output", "loss index")


@dataclass
class Totals:
    loss: float = 0.0


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


class Accumulating(Model):
    """Each attribute feeds the loss, so a wrong one changes the weights."""

    def __init__(self):
        super().__init__()
        self.outputs, self.by_parity, self.window = [], defaultdict(list), deque(maxlen=3)
        self.counts, self.totals, self.meter, self.best = np.zeros(4), Totals(), Meter(), None
        self.net[0].seen = 0
        self.register_buffer("average", torch.zeros(()), persistent=False)
        self.running = torchmetrics.RunningMean(window=3)
        self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.outputs.append(Output(loss, batch_idx))
        self.by_parity[batch_idx % 2].append(loss.item())
        self.window.append(loss.detach())
        self.counts[batch_idx] += 1
        self.totals.loss += loss.item()
        self.meter.total += loss.item()
        self.net[0].seen += 1
        self.average.lerp_(loss.detach(), 0.5)
        self.best = min(self.best or 9.0, loss.item())
        self.running(loss.detach())
        numbers = (sum(self.by_parity[0]), sum(self.window), self.counts.sum(), self.totals.loss, self.meter.total)
        numbers += (
            self.net[0].seen,
            self.average,
            self.best,
            self.running.compute(),
            self.extremes(loss.detach())["max"],
        )
        return loss * (1 + float(sum(numbers)) % 1)

    def on_train_epoch_end(self):
        self.log("mean", torch.stack([output.loss for output in self.outputs]).mean())
        self.outputs.clear()


class ActsAtEpochStart(Scheduled):
    def on_train_epoch_start(self):
        self.losses, self.noise = [], torch.rand(())
        self.starts = getattr(self, "starts", 0) + 1
        self.lr_schedulers()[1].step()
        self.net[0].weight.data.mul_(0.9)

    def training_step(self, batch, batch_idx):
        self.losses.append(super().training_step(batch, batch_idx))
        return self.losses[-1] * (len(self.losses) + self.noise + self.starts)


class CountsEpochs(pl.Callback):
    count = 0

    def on_train_epoch_start(self, trainer, module):
        self.count += 1

    def on_before_backward(self, trainer, module, loss):
        loss *= self.count


class SavesItsCount(CountsEpochs):
    def on_validation_batch_start(self, *args):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Noise:
    def __init__(self, generator=None):
        self.parts = {"generator": generator}

    def __call__(self, rows):
        self.parts["generator"] = self.parts["generator"] or np.random.default_rng(1)
        return torch.stack(rows) + self.parts["generator"].random()


def closure_noise():
    generator = random.Random(0)
    return lambda rows: torch.stack(rows) + generator.random()


def add_noise(generator, rows):
    return torch.stack(rows) + torch.rand((), generator=generator)


def collated(make, **options):
    return Recipe(lambda: DataLoader(Rows(), 4, collate_fn=make(), **options))


RECIPES = {
    "accumulated values": Recipe(model=Accumulating),
    "hooks at the start of an epoch": Recipe(
        model=ActsAtEpochStart, callbacks=lambda: [CountsEpochs(), SavesItsCount()]
    ),
    "generator made on first use": collated(Noise),
    "generator made in a worker": collated(Noise, num_workers=1),
    "generator in a closure": collated(closure_noise),
    "generator in a partial": collated(lambda: partial(add_noise, torch.Generator())),
}


@pytest.mark.parametrize("name", RECIPES)
def test_what_training_has_changed_comes_back(name):
    recipe = RECIPES[name]
    whole = recipe.run()
    for place in [("on_train_batch_end", 5, 0), ("on_train_batch_end", 7, 0), ("on_validation_batch_start", 3, 1)]:
        stopped = recipe.run(stop=place.__eq__)
        assert_same([stopped, recipe.run(seed=1, resume=stopped.checkpoint)], whole)


def resumed_model(first, second=None, **recipe):
    models = []
    stopped = Recipe(model=first, **recipe).leg(stop=after_batch(5))
    leg = Recipe(model=lambda: models.append((second or first)()) or models[0], **recipe).run(1, stopped.checkpoint)
    return models[0], leg.warnings, Path(stopped.checkpoint)


def stepping(action, **attributes):
    def training_step(self, batch, batch_idx):
        action(self)
        return Model.training_step(self, batch, batch_idx)

    def make():
        model = type("Stepping", (Model,), {"training_step": training_step})()
        vars(model).update(attributes)
        return model

    return make


def test_what_training_did_not_change_is_the_new_scripts():
    def count(self):
        self.steps += 1

    model, warnings, _ = resumed_model(stepping(count, steps=0, weight=1.0), stepping(count, steps=0, weight=2.0))
    assert (model.steps, model.weight, warnings) == (8, 2.0, [])


@pytest.mark.parametrize(
    "read", [time.time, time.monotonic, time.perf_counter_ns, lambda: time.time() + 60, lambda: time.monotonic() + 60]
)
def test_a_time_is_left_alone(read):
    def note(self):
        self.began = self.began or read()

    stopped = Recipe(model=stepping(note, began=None)).run(stop=after_batch(5))
    model, earliest = stepping(note, began=None)(), read()
    assert not Recipe(model=lambda: model).run(1, stopped.checkpoint).warnings and model.began >= earliest


def test_a_file_that_is_opened_on_first_use_is_opened_again():
    def write(self):
        if not self.is_ready:
            self.file, self.is_ready = open("notes", "a"), True  # noqa: SIM115
        self.file.write("step\n")

    model, warnings, _ = resumed_model(stepping(write, is_ready=False, steps=0))
    # The metrics are modules of their own, so the file keeps nothing else from being restored.
    assert not warnings and model.trainer.global_step == 8


def test_half_of_an_objects_state_is_not_restored():
    def write(self):
        if self.rows == 0:
            self.file = open("notes", "a")  # noqa: SIM115
        self.rows += self.file.write("x")

    model, warnings, _ = resumed_model(stepping(write, rows=0))
    assert model.rows == 2 and len(warnings) == 1 and "model.file" in warnings[0]


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda self: self.global_step == 2 and setattr(self, "phase", "late"), "model.phase"),
        (lambda self: self.global_step == 2 and setattr(self, "phase", torch.nn.functional.l1_loss), "model.phase"),
        (lambda self: self.cache.append(torch.zeros(10**6)), "model.cache is larger than 16 MB"),
        (lambda self: self.cache.append(object()), "model.cache holds"),
        (lambda self: next(self.numbers), "model.numbers is an iterator"),
        (lambda self: self.global_step == 2 and delattr(self, "phase"), "model.phase"),
    ],
    ids=["text", "function", "large", "object", "iterator", "deleted"],
)
def test_what_is_not_restored_is_named(action, named):
    extra = {"numbers": iter(range(99))} if "numbers" in named else {}
    model, warnings, path = resumed_model(lambda: stepping(action, phase="early", cache=[], **extra)())
    assert len(warnings) == 1 and named in warnings[0] and model.trainer.global_step == 8
    assert path.stat().st_size < 200_000


def test_an_epochs_end_does_not_crash_on_outputs_that_were_too_large():
    class Collects(Model):
        def on_train_epoch_start(self):
            self.outputs = []

        def training_step(self, batch, batch_idx):
            self.outputs.append(torch.zeros(2 * 10**6))
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            torch.stack(self.outputs)

    stopped = Recipe(model=Collects).run(stop=after_batch(3))
    resumed = Recipe(model=Collects).run(1, stopped.checkpoint)
    assert "model.outputs" in resumed.warnings[0] and resumed.events[-1][0] == "epoch end"


class Caching(Rows):
    def __init__(self):
        super().__init__()
        self.names, self.table, self.cache = ["row"] * 10**7, np.zeros(10**7), {}

    def __getitem__(self, index):
        self.cache[index] = np.random.default_rng(index).random(10**5)
        return super().__getitem__(index)


def test_a_large_dataset_and_its_cache_stay_out_of_the_file():
    _, warnings, path = resumed_model(Model, train=lambda: DataLoader(Caching(), 4))
    assert path.stat().st_size < 200_000 and len(warnings) == 1 and "data.dataset.cache" in warnings[0]


def test_too_many_parts_with_generators_are_named():
    def parts():
        rows = [Rows(1) for _ in range(300)]
        for part in rows:
            part.generator = random.Random(0)
        return DataLoader(ConcatDataset(rows), 75)

    assert "data.dataset.datasets has too many parts" in resumed_model(Model, train=parts)[1][0]


def test_the_walk_calls_no_code_of_the_users():
    class Touchy:
        def __getattribute__(self, name):
            Path(f"touched {name}").touch()
            return object.__getattribute__(self, name)

        __len__ = __iter__ = __eq__ = __bool__ = __repr__ = lambda self, *args: self.called

    _, warnings, _ = resumed_model(lambda: stepping(bool, touchy=Touchy(), inside=[Touchy()])())
    assert not warnings and not [name for name in os.listdir() if name.startswith("touched")]


def test_an_error_in_our_bookkeeping_only_costs_exactness():
    from lightning_graceful.state.objects import tracker

    tracker.walk = lambda *args: 1 / 0
    model, warnings, _ = resumed_model(Model)
    assert model.trainer.global_step == 8 and "ZeroDivisionError" in warnings[0]


class Averaging(pl.Callback):
    """Keeps a copy of the model, and has no ``state_dict``."""

    def on_fit_start(self, trainer, pl_module):
        self.copy, self.scale = deepcopy(pl_module.net), torch.nn.Parameter(torch.ones(()))
        self.copy.register_buffer("steps", torch.zeros(()))
        self.registered = pl_module.net[0], pl_module.net[0].weight

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.copy.steps += 1
        self.scale.data = 0.9 * self.scale.data
        for average, weight in zip(self.copy.parameters(), pl_module.net.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
            weight.data.lerp_(average.data, self.scale.data / self.copy.steps)


def stopped_twice(recipe):
    first = recipe.leg(stop=after_batch(1))
    second = recipe.leg(1, first.checkpoint, after_batch(5))
    return [first, second, recipe.leg(2, second.checkpoint)]


def test_weights_that_the_module_has_not_registered():
    recipe = Recipe(callbacks=lambda: [Averaging()])
    assert_same(stopped_twice(recipe), recipe.leg())


# bfloat16 uses the matrix units of processors that have them, which CI must not depend on.
@pytest.mark.parametrize("precision", ["64-true", *heavy("bf16-true", "bf16-mixed")])
def test_weights_keep_their_precision(precision):
    recipe = Recipe(options={"precision": precision})
    assert_same(stopped_twice(recipe), recipe.leg())


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.001)
        self.count, self.slow = 0, [each.data.clone() for each in self.param_groups[0]["params"]]

    def step(self, closure=None):
        loss = super().step(closure)
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 3 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


class WithATarget(Model):
    def __init__(self):
        super().__init__()
        self.targets = [deepcopy(self.net)]

    def configure_optimizers(self):
        return Lookahead(self.parameters())

    def training_step(self, batch, batch_idx):
        if self.global_step % 3 == 0:
            self.targets = [deepcopy(self.net).eval()]
        return super().training_step(batch, batch_idx) * (1 + self.targets[0](batch).sum().item() % 1)


def test_an_optimizer_of_the_users_and_the_mode_of_a_copy():
    recipe = Recipe(model=WithATarget)
    stopped = recipe.leg(stop=after_batch(4))
    assert_same([stopped, recipe.leg(1, stopped.checkpoint)], recipe.leg())


def test_a_copy_of_the_first_weights_that_a_resume_makes_from_later_ones_is_named():
    class Anchored(Model):
        def on_fit_start(self):
            self.anchors, self.constant = [each.detach().clone() for each in self.parameters()], torch.arange(3)

    _, (warning,), _ = resumed_model(Anchored)
    assert "model.anchors is not what" in warning and "constant" not in warning
