"""Loaders of every kind go on with the right batch, or the resume says that they do not."""

import gc
import itertools
import logging
import multiprocessing
import os
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass

import pytest
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from support.cases import InPlaceSampler
from support.resumable import Recipe, Scheduled, assert_same
from support.training import Batches, Rows, Stream, loader

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def after(batch):
    return lambda place: place[:2] == ("on_train_batch_end", batch)


def stopped_after(recipe, *batches):
    legs = []
    for stop in [*map(after, batches), lambda place: False]:
        legs.append(recipe.run(len(legs), legs[-1].checkpoint if legs else None, stop))
        assert legs[-1].checkpoint or len(legs) > len(batches), "the stop has saved nothing"
    return legs


def assert_exact(recipe, *batches):
    assert_same(stopped_after(recipe, *batches), recipe.run())


def count_batches(legs):
    return sum(event[0] == "batch" for leg in legs for event in leg.events)


def the_warning(legs):
    (warning,) = [warning for leg in legs for warning in leg.warnings]
    return warning


class Counting:
    """Has its own state and no length, so Lightning fetches one batch ahead of that state."""

    def __init__(self, length=4, wrap=lambda rows: rows):
        self.length, self.wrap, self.position = length, wrap, 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield self.wrap(torch.rand(2, 4) + self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class CountingStream(IterableDataset):
    """Has its own state, and does not forget one that was loaded, like Hugging Face's."""

    def __init__(self):
        self.position, self.loaded = 0, None

    def __iter__(self):
        self.position = self.loaded["position"] if self.loaded else 0
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(first, 16, step)[self.position :]:
            self.position += 1
            yield Rows(noisy=True)[index]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.loaded = state["position"], state


KINDS = {
    "shuffled": lambda batches: loader(4 * batches, noisy=True, shuffle=True),
    "workers": lambda batches: loader(4 * batches, noisy=True, shuffle=True, **PERSISTENT),
    "stream": lambda batches: DataLoader(Stream(4 * batches, noisy=True), 4),
    "list": lambda batches: Batches(list(torch.arange(batches * 8.0).view(batches, 2, 4))),
    "torchdata": lambda batches: StatefulDataLoader(Rows(4 * batches, noisy=True), 4, shuffle=True),
    "own state": Counting,
}


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize(
    ("short", "long"),
    [
        pytest.param(short, long, marks=[] if (number + 1) % len(KINDS) == other else pytest.mark.heavy)
        for (number, short), (other, long) in itertools.product(enumerate(KINDS), repeat=2)
    ],
)
@pytest.mark.sampled(every=4)
def test_combined_loaders(mode, short, long):
    # One that goes on where the last epoch has left it must not run out, or that epoch is shorter, and is named.
    length = 12 if mode == "min_size" else 5
    recipe = Recipe(lambda: CombinedLoader([KINDS[long](length), KINDS[short](2)], mode), options={"max_epochs": 3})
    assert_exact(recipe, *((0, 1, 2) if mode == "min_size" else (1, 2, 4, 8)))


class ReadOnly(Mapping):
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, key):
        return {"rows": self.rows}[key]

    def __iter__(self):
        return iter(["rows"])

    def __len__(self):
        return 1


class Encoding(UserDict):
    pass


@dataclass
class Fields:
    rows: torch.Tensor


class Unwraps(Scheduled):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            assert type(batch) is self.kind
            return batch["rows"] if isinstance(batch, Mapping) else batch.rows
        return batch


@pytest.mark.parametrize("kind", [dict, Encoding, ReadOnly, Fields])
def test_a_prefetched_batch_keeps_its_type(kind):
    Unwraps.kind = kind
    assert_exact(Recipe(lambda: Counting(wrap=lambda rows: kind(rows=rows)), model=Unwraps), 1, 5)


@pytest.mark.parametrize("options", [{}, PERSISTENT])
@pytest.mark.sampled(every=2)
def test_a_sampler_that_shuffles_in_place(options):
    assert_exact(Recipe(lambda: loader(noisy=True, sampler=InPlaceSampler(16), **options)), 1, 3, 5)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_validation_start"])
@pytest.mark.parametrize("kind", ["shuffled", "stream", "torchdata"])
@pytest.mark.sampled(every=4)
def test_a_hook_that_takes_a_batch_from_the_training_loader(kind, hook):
    def peek(module):
        next(iter(module.trainer.train_dataloader))

    model = type("Peeks", (Scheduled,), {hook: peek})
    assert_exact(Recipe(lambda: KINDS[kind](4), model=model, options={"num_sanity_val_steps": 0}), 1, 5)


def test_a_split_with_no_seed_is_named():
    legs = stopped_after(Recipe(lambda: DataLoader(random_split(Rows(32), [16, 16])[0], 4)), 1)
    assert "indices is not what it was" in the_warning(legs) and count_batches(legs) == 8


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, PERSISTENT])
@pytest.mark.sampled(every=2)
def test_a_loaded_state_serves_for_one_pass_only(options):
    assert_exact(Recipe(lambda: StatefulDataLoader(CountingStream(), 4, **options), options={"max_epochs": 4}), 1, 7)


def test_a_later_epoch_that_is_shorter_is_named():
    class Shrinks(Counting):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.length = 3

    legs = stopped_after(Recipe(Shrinks, options={"max_epochs": 3}), 5)
    assert "had 3 batches, where an earlier one had 4" in the_warning(legs)


def test_a_state_that_fails_to_load_gives_way_to_a_replay():
    class Broken(Counting):
        def load_state_dict(self, state):
            self.position = 99
            raise KeyError("shard")

    assert_exact(Recipe(Broken), 1, 5)


@pytest.mark.parametrize("fault", ["loading", "reading", "complaint"])
@pytest.mark.forks
def test_the_workers_of_a_failed_state_are_gone_before_its_replay(fault):
    """Left to the collector, they would idle on, and a later worker would print a traceback as it collects them."""

    class Refuses(CountingStream):
        def load_state_dict(self, state):
            if fault == "loading":
                raise KeyError("shard")
            super().load_state_dict(state)

        def __iter__(self):
            if self.loaded and fault == "reading":
                raise KeyError("shard")
            if self.loaded:
                logging.getLogger("library").warning("the shuffle buffer is lost")
            yield from super().__iter__()

    class CountsWorkers(Scheduled):
        def on_train_batch_start(self, *_):
            assert len(multiprocessing.active_children()) <= 2

    gc.disable()
    assert_exact(Recipe(lambda: StatefulDataLoader(Refuses(), 2, num_workers=2), model=CountsWorkers), 1)


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_every_batch_of_a_replay_is_checked(changed):
    batches = list(torch.arange(40.0).view(5, 2, 4))

    class FromDisk:
        def __iter__(self):
            return iter(torch.load("batches.pt"))

    recipe = Recipe(FromDisk)
    torch.save(batches, "batches.pt")
    first = recipe.run(stop=after(2))
    batches[changed] = batches[changed] + 1
    torch.save(batches, "batches.pt")
    assert "other batches" in the_warning([recipe.run(resume=first.checkpoint)])


class BuildsLate(DataLoader):
    """As litdata's does, it builds torch's iterator only when the first batch is asked for."""

    position = 0

    def __iter__(self):
        self.dataset.first = self.position
        for batch in super().__iter__():
            self.position = (self.position + 1) % 4
            yield batch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Rest(IterableDataset):
    first = 0

    def __iter__(self):
        return (torch.rand(2, 4) + index for index in range(self.first, 4))

    def __len__(self):
        return 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_builds_its_iterator_late(workers):
    assert_exact(Recipe(lambda: BuildsLate(Rest(), None, num_workers=workers)), 0, 2, 5)


def test_a_loader_is_not_asked_for_a_state_that_it_has_yet_to_take_up():
    class Slow(Counting):
        loaded = None

        def __iter__(self):
            self.position, self.loaded = self.loaded or self.position, None
            yield from super().__iter__()

        def __len__(self):
            return self.length

        def load_state_dict(self, state):
            self.loaded = state["position"]

    recipe = Recipe(Slow, options={"val_check_interval": 2, "max_epochs": 1})
    first = recipe.run(stop=lambda place: place[0] == "on_validation_batch_start")
    second = recipe.run(1, first.checkpoint, lambda place: place[0] == "on_validation_batch_start")
    assert_same([first, second, recipe.run(2, second.checkpoint)], recipe.run())


class PerProcess:
    """Makes its generator anew in each process, as the collators of transformers do."""

    def __init__(self, opens=False):
        self.opens, self.generator, self.pid, self.file = opens, None, None, None

    def __call__(self, rows):
        if self.pid != os.getpid():
            self.generator, self.pid = torch.Generator().manual_seed(1), os.getpid()
            self.file = open(__file__) if self.opens else None  # noqa: SIM115
        assert self.file or not self.opens
        return torch.stack(rows) + torch.rand(4, generator=self.generator)


@pytest.mark.parametrize("options", [{}, PERSISTENT])
def test_a_generator_that_is_made_for_each_process(options):
    assert_exact(Recipe(lambda: loader(collate_fn=PerProcess(), **options)), 1, 3, 5)


def test_a_state_that_is_incomplete_gives_way_to_a_replay_with_a_new_generator():
    class Complains(CountingStream):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            logging.getLogger("stream").warning("the buffer is lost")

    assert_exact(Recipe(lambda: StatefulDataLoader(Complains(), 4, collate_fn=PerProcess())), 1, 5)


def test_a_file_that_is_opened_with_that_generator_is_still_opened():
    legs = stopped_after(Recipe(lambda: loader(collate_fn=PerProcess(opens=True))), 1)
    assert "collate_fn" in the_warning(legs) and count_batches(legs) == 8
