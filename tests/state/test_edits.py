"""The script wins: what it starts otherwise in its next life takes effect, or is named."""

import glob
import itertools
import os
import random
import shutil
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from support.jobs import output, signal_self
from support.marks import heavy
from support.resumable import Recipe, after_batch, assert_same
from support.training import At, Model, Rows, loader, make_trainer


@dataclass(frozen=True)
class Script:
    constant: float = 1.0
    annealed: float = 1.0
    in_dict: float = 1.0
    in_list: float = 1.0
    table_size: int = 3
    table_start: float = 1.0
    data: str = "old"
    seed: int = 0


EDITS = {"table_size": 5, "data": "new", "seed": 1} | dict.fromkeys(
    ("constant", "annealed", "in_dict", "in_list", "table_start"), 100.0
)


class Editable(Model):
    def __init__(self, script):
        super().__init__()
        self.constant, self.annealed, self.steps = script.constant, script.annealed, 0
        self.by_name, self.listed = {"counted": 0, "edited": script.in_dict}, [0, script.in_list]
        self.sized, self.filled = torch.zeros(script.table_size), np.full(3, script.table_start)
        self.draws = []

    def training_step(self, batch, batch_idx):
        self.annealed *= 0.99
        self.steps += 1
        self.by_name["counted"] += 1
        self.listed[0] += 1
        self.sized += 1
        self.filled *= 0.99
        Path("draw").write_text(str(torch.rand(()).item()))
        return super().training_step(batch, batch_idx)


class Files(Dataset):
    """It changes its list, as one does that shuffles its files."""

    def __init__(self, folder):
        self.files = [f"{folder}/{number}" for number in range(16)]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.files.append(self.files.pop(0))
        Path("folder").write_text(os.path.dirname(self.files[0]))
        return Rows()[index]


def life(script, **options):
    models = []
    recipe = Recipe(
        lambda: DataLoader(Files(script.data), 4, shuffle=True),
        model=lambda: models.append(Editable(script)) or models[0],
        callbacks=lambda: [ModelCheckpoint("kept", save_top_k=-1, every_n_train_steps=1)],
    )
    return recipe.run(script.seed, **options), models[0]


@pytest.mark.parametrize("seed", [0, 1, *heavy(*range(2, 40))])
def test_each_edit_takes_effect_or_is_named(seed):
    chooser = random.Random(seed)
    edits = {name: EDITS[name] for name in chooser.sample(sorted(EDITS), chooser.randint(1, 4))}
    is_branch, batch = seed % 2, chooser.randint(1, 5)
    life(Script())
    usual_draw = Path("draw").read_text()
    shutil.rmtree("kept")
    stopped, _ = life(Script(), stop=after_batch(batch))
    path = shutil.copy(glob.glob("kept/*-step=1.ckpt")[0], "copy.ckpt") if is_branch else stopped.checkpoint
    before = len(output())
    resumed, model = life(replace(Script(), **edits), resume=path)
    said = " ".join([*resumed.warnings, output()[before:]])

    took_effect = {
        "constant": model.constant == 100,
        "annealed": model.annealed > 90,
        "in_dict": model.by_name["edited"] == 100,
        "in_list": model.listed[1] == 100,
        "table_size": len(model.sized) == 5,
        "table_start": model.filled[0] > 90,
        "data": Path("folder").read_text() == "new",
        "seed": Path("draw").read_text() != usual_draw,
    }
    # Under another seed a table may start otherwise by chance, and a continuation keeps its generators.
    excuses = {"table_start": "model.filled", "seed": "seed"} if "seed" in edits and not is_branch else {}
    for name, has_effect in took_effect.items():
        if name in excuses and name in edits:
            assert not has_effect and excuses[name] in said, (name, edits, said)
        else:
            assert has_effect == (name in edits), (name, edits, said)
    if not is_branch:
        assert (model.steps, model.by_name["counted"], model.listed[0]) == (8, 8, 8)
        names = {"annealed": "annealed", "in_dict": "by_name.edited", "in_list": "listed[1]", "table_size": "sized"}
        for name, attribute in names.items():
            assert (f"model.{attribute}" in said) == (name in edits), (name, edits, said)


@pytest.mark.heavy
def test_a_value_that_the_script_restores_by_itself_is_no_edit():
    class Restores(Model):
        def __init__(self):
            super().__init__()
            self.count = 0

        def on_train_batch_start(self, *_):
            self.count += 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = self.count

        def on_load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    recipe = Recipe(model=Restores)
    stopped = recipe.run(stop=after_batch(2))
    assert_same([stopped, recipe.run(resume=stopped.checkpoint)], recipe.run())


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_second_fit_of_the_same_objects_tells_the_first_ones_work_from_an_edit(is_edited):
    model, data, saver = (
        Editable(Script()),
        DataLoader(Files("old"), 4),
        partial(ModelCheckpoint, every_n_train_steps=2),
    )
    with suppress(KeyboardInterrupt):
        make_trainer(At("on_train_batch_end", signal_self, nth=3), saver("saved")).fit(model, data)
    for path in glob.glob("saved/interrupted*"):  # so the objects are ahead of the checkpoint
        os.remove(path)
    model.annealed = 100.0 if is_edited else model.annealed
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        make_trainer(saver("saved")).fit(model, data, ckpt_path="last")
    assert model.steps == 8 and (model.annealed > 90) == is_edited
    assert ["model.annealed" in str(each.message) for each in said if "not exact" in str(each.message)] == (
        [True] if is_edited else []
    )


def test_a_place_in_a_table_that_has_become_smaller_starts_anew():
    def queue(length):
        def push(self):
            self.queue[self.place] = 1
            self.place = (self.place + 1) % length

        return Recipe(model=with_step(push, queue=torch.zeros(length), place=0))

    (warning,) = queue(4).run(resume=queue(10).run(stop=after_batch(5)).checkpoint).warnings
    assert "model.queue" in warning and "model.place" in warning


@pytest.mark.parametrize(("name", "before", "after"), [("scale", 1, 2), ("root", "first", "second")])
@pytest.mark.heavy
def test_a_datasets_number_makes_it_other_data_and_its_folder_does_not(name, before, after):
    def recipe(value):
        rows = Rows()
        setattr(rows, name, value)
        os.mkdir(str(value))
        return Recipe(lambda: DataLoader(rows, 4))

    resumed = recipe(after).run(resume=recipe(before).run(stop=after_batch(1)).checkpoint)
    assert len(resumed.warnings) == (name == "scale") and f"data.dataset.{name}" in str(resumed.warnings) + output()


def test_a_dataset_that_outlives_its_reloaded_loaders_is_the_same_data():
    class Counting(Rows):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index) + self.loads / 100

    class Reloads(Model):
        def __init__(self):
            super().__init__()
            self.rows = Counting()
            self.rows.loads = 0

        def train_dataloader(self):
            return DataLoader(self.rows, 4)

    recipe = Recipe(lambda: None, model=Reloads, options={"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3})
    stopped = recipe.run(stop=after_batch(5))
    assert_same([stopped, recipe.run(1, stopped.checkpoint)], recipe.run())


# Seeds


def branch(path, make_loader, prepare=lambda: None):
    prepare()
    model, rows = Model(), []
    watch = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *args: rows.extend(args[2].tolist()))
    trainer = make_trainer(watch, ModelCheckpoint("kept", save_top_k=-1, every_n_train_steps=2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the callback's list is not saved
        trainer.fit(model, make_loader(), ckpt_path=path)
    return rows


@pytest.mark.parametrize("how", ["manual_seed", *heavy("generator", "workers")])
def test_branches_under_other_seeds_differ_and_finish_the_epoch_first(how):
    def rows(seed, path=None):
        options = {
            "generator": {"generator": torch.Generator().manual_seed(seed)},
            "workers": {"num_workers": 1, "persistent_workers": True},
        }.get(how, {})
        seeding = partial(pl.seed_everything, 0) if how == "generator" else partial(torch.manual_seed, seed)
        return branch(path, lambda: loader(noisy=how == "workers", shuffle=True, **options), seeding)

    whole = rows(0)
    path = shutil.copy(glob.glob("kept/*-step=2.ckpt")[0], "copy.ckpt")
    assert rows(0, path) == whole[8:] and "This branch" not in output()
    first, second = rows(1, path), rows(2, path)
    assert first != second and output().count("This branch") == 2
    assert [row[0] for row in first[:8]] == [row[0] for row in second[:8]] == [row[0] for row in whole[8:16]]
    if how == "workers":
        assert first[0] != second[0]


# Data


class Shards(IterableDataset):
    def __init__(self, folder):
        self.files = [f"{folder}/{number}" for number in range(4)]

    def __iter__(self):
        random.shuffle(self.files)
        for name in self.files:
            Path("read").write_text(name)
            yield torch.full((2, 4), float(name[-1]))


def test_a_new_phase_reads_its_own_files_and_says_nothing():
    def phase(folder, epochs):
        return Recipe(lambda: DataLoader(Shards(folder), None), options={"max_epochs": epochs})

    phase("old", 1).run()
    assert not phase("new", 2).run(resume="saved/epoch=0-step=4.ckpt").warnings
    assert Path("read").read_text().startswith("new/")


class From(Sampler):
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 16

    def __iter__(self):
        return iter(range(self.start, 16))


@pytest.mark.parametrize(("start", "workers"), [(8, 0), (8, 2), (5, 0)])
@pytest.mark.sampled(every=2)
def test_a_sampler_that_begins_elsewhere_is_not_advanced_again(start, workers):
    def recipe(start):
        return Recipe(lambda: loader(sampler=From(start), num_workers=workers), options={"max_epochs": 1})

    resumed = recipe(start).run(resume=recipe(0).run(stop=after_batch(1)).checkpoint)
    assert [row[0] for event in resumed.events if event[0] == "batch" for row in event[-1]] == [
        *range(start, start + 8)
    ]
    is_explained = start == 8
    assert bool(resumed.warnings) != is_explained and ("data.sampler.start" in output()) == is_explained


def test_a_queue_loses_no_sample_to_a_replay():
    class Queue(IterableDataset):
        def __iter__(self):
            while waiting := sorted(Path("queue").iterdir()):
                waiting[0].unlink()
                yield torch.full((2, 4), float(waiting[0].name))

    os.mkdir("queue")
    for number in range(8):
        Path(f"queue/{number}").touch()
    recipe = Recipe(lambda: DataLoader(Queue(), None), options={"max_epochs": 1})
    stopped = recipe.run(stop=after_batch(1))
    left = len(os.listdir("queue"))
    resumed = recipe.run(resume=stopped.checkpoint)
    assert sum(event[0] == "batch" for event in resumed.events) == left and "none is skipped" in resumed.warnings[0]


@pytest.mark.heavy
def test_a_hook_that_takes_a_batch_from_persistent_workers_is_named():
    class Peeks(Model):
        def on_train_epoch_start(self):
            next(iter(self.trainer.train_dataloader))

    recipe = Recipe(lambda: loader(noisy=True, shuffle=True, num_workers=1, persistent_workers=True), model=Peeks)
    (warning,) = recipe.run(resume=recipe.run(stop=after_batch(5)).checkpoint).warnings
    assert "a hook takes batches" in warning


# Weights that a hook swaps


class Average(pl.Callback):
    """Shows the average in each validation, and puts the raw weights back in the hook ``back``."""

    def __init__(self, back):
        self.mean = self.parked = None
        setattr(self, back, self.show_raw)
        if back == "on_train_epoch_start":
            self.on_fit_start = self.show_average

    def show_average(self, trainer, module):
        weight = module.net[0].weight.data
        self.mean = weight.clone() if self.mean is None else self.mean
        self.parked = weight.clone() if self.parked is None else self.parked
        weight.copy_(self.mean)

    on_validation_start = show_average

    def show_raw(self, trainer, module):
        module.net[0].weight.data.copy_(self.parked)
        self.parked = None

    def on_train_batch_end(self, trainer, module, *_):
        self.mean = (module.net[0].weight.data if self.mean is None else self.mean).lerp(module.net[0].weight.data, 0.1)


class SavedAverage(Average):
    def state_dict(self):
        return {"mean": self.mean, "parked": self.parked}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("kind", "back"),
    list(itertools.product([SavedAverage, Average], ["on_train_epoch_start", "on_validation_end"])),
)
@pytest.mark.sampled(every=4)
def test_a_run_whose_hooks_swap_weights_resumes_exactly_from_a_stop_anywhere(kind, back):
    recipe = Recipe(callbacks=lambda: [kind(back)], options={"max_epochs": 3, "limit_train_batches": 2})
    whole = recipe.run()
    for place in [each for each in whole.places if each[1] in (2, 3)]:
        stopped = recipe.run(stop=place.__eq__)
        assert_same([stopped, recipe.run(1, stopped.checkpoint)], whole)


def test_weights_that_a_start_hook_loads_and_the_file_lacks_stay():
    class WithBackbone(Model):
        def __init__(self):
            super().__init__()
            self.backbone, self.strict_loading = torch.nn.Linear(4, 4).requires_grad_(False), False

        def on_fit_start(self):
            self.backbone.weight.fill_(0.5), self.backbone.bias.zero_()

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["backbone.weight"], checkpoint["state_dict"]["backbone.bias"]

    recipe = Recipe(model=WithBackbone)
    stopped = recipe.run(stop=after_batch(2))
    assert_same([stopped, recipe.run(1, stopped.checkpoint)], recipe.run())


def test_a_hook_whose_state_is_not_in_the_file_is_not_called():
    class Swaps(Model):
        def on_validation_start(self):
            self.parked = self.net[0].weight.detach().clone()

        def on_validation_end(self):
            self.net[0].weight.data.copy_(self.parked)

    saver = partial(ModelCheckpoint, "kept", monitor="val_loss", save_top_k=-1)
    recipe = Recipe(model=Swaps, callbacks=lambda: [saver()], options={"val_check_interval": 3})
    recipe.run()
    resumed = recipe.run(resume=shutil.copy("kept/epoch=0-step=3.ckpt", "copy.ckpt"))
    assert "model.parked" in resumed.warnings[0] and resumed.events[-1][0] == "epoch end"


@pytest.mark.heavy
def test_the_last_pass_of_swa_is_named():
    class Normalized(Model):
        def __init__(self):
            super().__init__()
            self.net.insert(0, torch.nn.BatchNorm1d(4))

    if "state_dict" not in vars(torch.optim.swa_utils.SWALR):
        return  # this torch's scheduler cannot be loaded with `weights_only=True`
    recipe = Recipe(model=Normalized, callbacks=lambda: [pl.callbacks.StochasticWeightAveraging(0.05, 1)])
    assert "StochasticWeightAveraging" in recipe.run(resume=recipe.run(stop=after_batch(9)).checkpoint).warnings[0]


# No guesses about objects


def with_step(action, **attributes):
    class Stepping(Model):
        def __init__(self):
            super().__init__()
            vars(self).update(attributes)

        def on_train_batch_start(self, *_):
            action(self)

    return Stepping


def warnings_after(model):
    recipe = Recipe(model=model)
    return recipe.run(resume=recipe.run(stop=after_batch(5)).checkpoint).warnings


def test_a_total_that_is_near_the_date_is_named():
    def count(self):
        self.tokens = {1: round(time.time(), -6), 5: self.tokens + 1e6}.get(self.global_step, self.tokens)

    assert "model.tokens" in warnings_after(with_step(count, tokens=0.0))[0]


@pytest.mark.heavy
def test_a_timer_of_the_validation_is_not_named():
    class Timed(Model):
        def on_validation_start(self):
            self.began = time.perf_counter()

    recipe = Recipe(model=Timed)
    for batch in (1, 5):
        assert not recipe.run(resume=recipe.run(stop=after_batch(batch)).checkpoint).warnings


def test_a_method_that_was_put_back_and_a_figure_are_not_named():
    figure = type("Figure", (), {"__module__": "matplotlib.figure"})

    def act(self):
        if self.global_step == 1:
            self.net.extra_repr, self.figure, self.figures = self.net.extra_repr, figure(), [figure()]
        self.steps += 1

    assert not warnings_after(with_step(act, steps=0, figure=None))


@pytest.mark.heavy
def test_a_project_that_is_installed_behaves_as_from_its_folder():
    class Installed(Model):
        __module__ = "fsspec"
        steps = 0

        def training_step(self, batch, batch_idx):
            type(self).steps += 1
            return super().training_step(batch, batch_idx) * self.steps

    recipe = Recipe(model=Installed)
    stopped = recipe.leg(stop=after_batch(2))
    assert_same([stopped, recipe.leg(1, stopped.checkpoint)], recipe.leg())
