"""What a checkpoint cannot hold is named at the resume. What only looks like state is not."""

import enum
import random
from array import array
from collections import Counter
from decimal import Decimal
from functools import partial
from queue import Queue

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from support.resumable import Recipe, after_batch, assert_same
from support.training import Model, Rows


class Helper:
    """Of an installed library that has no ``state_dict``."""

    __module__ = "fsspec"

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Extension(Exception):
    """Keeps its arguments where an extension type keeps its arrays: in no attribute that can be listed."""

    __module__ = "fsspec"


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return advance


def add(owner, name, amount=1):
    setattr(owner, name, getattr(owner, name) + amount)


class Acting(Model):
    def __init__(self, make, action):
        super().__init__()
        self.thing, self.action = make(), action

    def training_step(self, batch, batch_idx):
        factor = self.action(self)
        return super().training_step(batch, batch_idx) * (factor if torch.is_tensor(factor) else 1)


def warnings_of(recipe, stop=after_batch(5)):  # noqa: B008
    return recipe.run(1, recipe.run(stop=stop).checkpoint).warnings


def once(action):
    return lambda self: self.global_step == 2 and action(self)


CHANGES = {
    "thing.count": (lambda: Helper(count=0), lambda self: add(self.thing, "count")),
    "thing._steps": (lambda: Helper(_steps=0), lambda self: add(self.thing, "_steps")),
    "thing.history": (lambda: Helper(history=[]), lambda self: self.thing.history.append(1)),
    "thing.seen": (lambda: Helper(seen=Counter()), lambda self: self.thing.seen.update([self.global_step])),
    "thing.mode": (lambda: Helper(mode="a"), once(lambda self: setattr(self.thing, "mode", "b"))),
    "thing.mean": (Helper, lambda self: setattr(self.thing, "mean", np.random.rand(2))),
    "thing.total": (lambda: Helper(total=0), lambda self: setattr(self, "thing", Helper(total=self.thing.total + 1))),
    "thing[99].row": (lambda: [Helper(row=np.zeros(2)) for _ in range(100)], lambda self: add(self.thing[99], "row")),
    "thing.count in a closure": (counter, lambda self: self.thing()),
    "thing.queue": (Queue, lambda self: self.thing.put(1)),
    "thing in an extension type": (
        lambda: Extension(np.zeros(2)),
        lambda self: self.thing.args[0].fill(self.global_step),
    ),
    "thing as an enum": (lambda: Phase.EARLY, once(lambda self: setattr(self, "thing", Phase.LATE))),
    "thing as a decimal": (Decimal, lambda self: add(self, "thing")),
    "thing as bytes": (bytearray, lambda self: self.thing.append(1)),
    "thing as an array": (lambda: array("f"), lambda self: self.thing.append(1)),
    "thing as a dtype": (lambda: torch.float32, once(lambda self: setattr(self, "thing", torch.float64))),
    "thing.affine": (lambda: torch.nn.BatchNorm1d(1), once(lambda self: setattr(self.thing, "affine", False))),
    "net.hook count": (int, once(lambda self: self.net.register_forward_hook(lambda *_: None))),
    "trainer.gradient_clip_val": (int, once(lambda self: setattr(self.trainer, "gradient_clip_val", 0.5))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_is_not_restored_is_named(name):
    (warning,) = warnings_of(Recipe(model=partial(Acting, *CHANGES[name])))
    assert name.split(" in ")[0].split(" as ")[0] in warning


def test_a_helpers_count_is_named_although_the_first_step_makes_it_again():
    (warning,) = warnings_of(Recipe(model=partial(Acting, *CHANGES["thing.count"])), after_batch(0))
    assert "thing.count" in warning


def keep_last_draw(helper):
    helper.drawn = {"angle": helper.generator.random()}


HARMLESS = {
    "private cache": (lambda: Helper(_cache={}), lambda self: self.thing._cache.update({str(self.global_step): 1})),
    "private result": (lambda: Helper(_last=None), lambda self: setattr(self.thing, "_last", torch.rand(()))),
    "made on first use": (Helper, lambda self: vars(self.thing).setdefault("table", np.eye(2)).sum()),
    "last draw": (lambda: Helper(generator=random.Random(0), drawn={}), lambda self: keep_last_draw(self.thing)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_helpers_cache_is_not(name):
    assert not warnings_of(Recipe(model=partial(Acting, *HARMLESS[name])))


class Transformed(Rows):
    def __init__(self, transform):
        super().__init__()
        self.helper, self.is_open, self.transform = Helper(count=0), False, transform

    def __getitem__(self, index):
        self.transform(self, index)
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("named", "transform"),
    [
        ("helper.count", lambda self, index: add(self.helper, "count")),
        ("is_open", lambda self, index: index == 0 and setattr(self, "is_open", True)),
    ],
)
@pytest.mark.forks
def test_a_change_in_a_dataset_is_named(named, transform, workers):
    recipe = Recipe(lambda: DataLoader(Transformed(transform), 2, num_workers=workers))
    (warning,) = warnings_of(recipe, after_batch(2))
    assert f"data.dataset.{named}" in warning


def test_validation_data_that_opens_on_first_use_gets_its_turn():
    def validation():
        return DataLoader(Transformed(lambda self, index: setattr(self, "is_open", True)), 4)

    assert not warnings_of(Recipe(validation=validation))


class BackwardEverySecondStep(Model):
    def __init__(self, is_in_place):
        super().__init__()
        self.automatic_optimization, self.is_in_place, self.total = False, is_in_place, torch.zeros(())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.total = self.total.add_(loss) if self.is_in_place else self.total + loss
        if batch_idx % 2:
            self.manual_backward(self.total)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.total = torch.zeros(())


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_gradient_that_would_flow_to_before_the_stop_is_named(is_in_place):
    (warning,) = warnings_of(Recipe(model=partial(BackwardEverySecondStep, is_in_place)), after_batch(0))
    assert "model.total" in warning and "gradient" in warning


def test_a_librarys_layer_that_detaches_its_memory_at_the_next_step():
    def remember(self):
        self.net[0].memory = getattr(self.net[0], "memory", torch.ones(())).detach() + self.net[0].bias[0]
        return self.net[0].memory.cos()

    recipe = Recipe(model=partial(Acting, int, remember))
    stopped = recipe.run(stop=after_batch(5))
    assert_same([stopped, recipe.run(1, stopped.checkpoint)], recipe.run())


def test_a_result_with_a_graph_that_is_too_large():
    def keep(self):
        self.thing = self.net[0].bias[0].repeat(5 * 10**6)

    (warning,) = warnings_of(Recipe(model=partial(Acting, int, keep)))
    assert "model.thing is larger than 16 MB" in warning


def test_more_trained_items_than_stay_shared():
    def codes():
        return [torch.zeros(1, requires_grad=True) for _ in range(10_001)]

    (warning,) = warnings_of(Recipe(model=partial(Acting, codes, lambda self: self.thing[0].data.add_(1))))
    assert "model.thing has too many parts" in warning


def test_the_last_of_many_tensors_that_a_resume_makes_otherwise():
    def make():
        layers = torch.nn.ModuleList(torch.nn.Identity() for _ in range(300))
        for layer in layers:
            layer.table = torch.zeros(1)
        layers[-1].table = torch.rand(1)
        return layers

    (warning,) = warnings_of(Recipe(model=partial(Acting, make, bool)))
    assert "model.thing.299.table" in warning
