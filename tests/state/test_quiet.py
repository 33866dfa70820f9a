"""A run that nobody stops publishes nothing of its user's, keeps nothing alive, and pays a bounded price."""

import gc
import shutil
import sys
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from lightning_graceful.state import generators
from lightning_graceful.state.objects import fingerprints
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, DataLoader

from support.jobs import output
from support.resumable import Recipe, after_batch, assert_same
from support.training import Model, Rows, loader, make_trainer

LABELS = np.arange(777, 785)


class Caching(Rows):
    def __init__(self):
        super().__init__()
        self.cache, self.path, self.draws = {}, "/SECRET folder/file", {"SECRET source": np.random.default_rng(0)}

    def __getitem__(self, index):
        self.cache[index] = f"SECRET sample {index}"
        return super().__getitem__(index) + self.draws["SECRET source"].random()


class Remembering(Model):
    def __init__(self):
        super().__init__()
        self.token, self.by_user = None, {"SECRET user": 0, "helper": Rows()}

    def on_train_batch_start(self, batch, batch_idx):
        self.token, self.shown, self.labels = "SECRET token", ["SECRET text"], torch.from_numpy(LABELS.copy())
        self.by_user["SECRET user"] = 123456789
        self.trainer.callback_metrics["labels"] = self.labels


@pytest.mark.parametrize("workers", [0, 1])
def test_an_ordinary_checkpoint_holds_no_text_sample_label_or_key(workers):
    saver = ModelCheckpoint("SECRET directory", save_top_k=-1, every_n_train_steps=3)
    make_trainer(saver).fit(Remembering(), DataLoader(Caching(), 4, num_workers=workers), loader())
    for path in Path(saver.dirpath).iterdir():
        (packed,) = torch.load(path, weights_only=True)["lightning_graceful"]["ranks"]
        state = zlib.decompress(packed["state"].numpy().tobytes())
        assert b"random generators" in state
        for secret in (b"SECRET", LABELS.tobytes(), (123456789).to_bytes(4, "little")):
            assert secret not in state


def test_a_generator_under_a_key_that_is_withheld_is_found_again():
    class Drawing(Caching):
        def __getitem__(self, index):
            return Rows()[index] + self.draws["SECRET source"].random()

    recipe = Recipe(
        lambda: DataLoader(Drawing(), 4), callbacks=lambda: [ModelCheckpoint("kept", every_n_train_steps=5)]
    )
    whole = recipe.run()
    resumed = recipe.run(resume=shutil.copy("kept/epoch=1-step=5.ckpt", "copy.ckpt"))
    assert (resumed.warnings, resumed.weights) == ([], whole.weights)


class Ranking(Model):
    def __init__(self):
        super().__init__()
        self.auroc = torchmetrics.AUROC("binary")

    def training_step(self, batch, batch_idx):
        self.auroc.update(batch[:, 0].sigmoid(), torch.tensor([0, 1, 0, 1]))
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("options", [{"every_n_train_steps": 2}, {"every_n_train_steps": 4}, {"monitor": "auroc"}])
def test_a_metric_whose_state_is_withheld_is_named_only_if_it_is_still_needed(options):
    recipe = Recipe(model=Ranking, callbacks=lambda: [ModelCheckpoint("kept", "{step}", save_top_k=-1, **options)])
    recipe.run()
    resumed = recipe.run(resume=shutil.copy(f"kept/step={options.get('every_n_train_steps', 4)}.ckpt", "copy.ckpt"))
    assert ["model.auroc" in each for each in resumed.warnings] == ([] if "monitor" in options else [True])
    assert "auroc" in resumed.events[-1][1]


class Dropping(Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.bank, self.outputs = torch.nn.Linear(4, 4).requires_grad_(False), None, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.001)

    def drop(self, name, tensor_of):
        reference = weakref.ref(tensor_of(getattr(self, name)))
        setattr(self, name, None)
        gc.collect()
        assert reference() is None, name

    def on_train_epoch_start(self):
        self.bank, self.outputs = torch.zeros(10**6), [torch.zeros(2) for _ in range(3)]
        if self.teacher is not None:
            self.drop("teacher", lambda module: module.weight)

    def on_validation_start(self):
        if not self.trainer.sanity_checking:
            self.drop("bank", lambda tensor: tensor)
            self.drop("outputs", lambda outputs: outputs[0])


def test_what_a_hook_drops_is_freed_at_once():
    Recipe(model=Dropping, options={"max_epochs": 1}).run()


def test_a_stop_waits_for_the_end_of_a_validation_that_has_dropped_something():
    class Consumes(Model):
        def on_train_epoch_start(self):
            self.bank = torch.rand(10**6)

        def on_validation_start(self):
            if not self.trainer.sanity_checking:
                self.net[0].bias.data += 0 * self.bank[0]
                self.bank = None

    recipe = Recipe(model=Consumes)
    stopped = recipe.run(stop=lambda place: place[0] == "on_validation_batch_start")
    assert_same([stopped, recipe.run(1, stopped.checkpoint)], recipe.run())


def test_a_devices_generator_is_set_only_if_something_drew_from_it():
    stand_in, calls, device = torch.Generator(), [], torch.device("cuda")
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = (
        lambda _: stand_in.get_state(),
        lambda *args: calls.append(args),
    )
    with generators.undisturbed(device):
        torch.rand(1)
    assert not calls
    with generators.undisturbed(device):
        torch.rand(1, generator=stand_in)
    assert len(calls) == 1


@pytest.mark.forks
def test_a_worker_reads_no_tensor_of_a_device():
    class OnDevice(torch.Tensor):
        is_cpu = False

        def is_shared(self):
            Path("touched").touch()

    rows = Rows()
    rows.table = torch.zeros(2).as_subclass(OnDevice)
    recipe = Recipe(lambda: DataLoader(rows, 4, num_workers=1))
    assert not recipe.run(resume=recipe.run(stop=after_batch(1)).checkpoint).warnings and not Path("touched").exists()


def test_a_transposed_tensor_is_sampled_as_its_copy_is():
    table = torch.rand(300, 400).T
    assert fingerprints.of_attribute(table) == fingerprints.of_attribute(table.contiguous())


def test_ten_times_the_data_is_not_ten_times_the_work():
    def work(parts):
        read, done = fingerprints.read, []
        fingerprints.read = lambda *args: done.append(result := read(*args)) or result
        datasets = [Rows(4) for _ in range(parts)]
        for each in datasets:
            each.records = [{"path": f"{row}.jpg", "box": [1.0, 2.0]} for row in range(200)]
        recipe = Recipe(lambda: DataLoader(ConcatDataset(datasets), 4), options={"limit_train_batches": 4})
        stopped = recipe.run(stop=after_batch(1))
        assert not recipe.run(resume=stopped.checkpoint).warnings
        fingerprints.read = read
        return sum(units for _, units in done)

    assert work(100) < 2 * work(10)
    assert "Only a sample of data.dataset.datasets[" in output()


class Imports:
    """A collate function that tells whether Lightning is imported. Unpickling it does not import this file."""

    def __reduce__(self):
        return eval, ("lambda _: 'pytorch_lightning' in __import__('sys').modules",)


@pytest.mark.heavy
def test_a_spawned_worker_does_not_import_lightning():
    sys.modules["__main__"].__spec__ = None
    vars(sys.modules["__main__"]).pop("__file__", None)  # as in a notebook, the worker has no script to import
    data = DataLoader(torch.ones(4, 4), 2, num_workers=1, multiprocessing_context="spawn", collate_fn=Imports())
    seen = []
    model = Model()
    model.on_before_batch_transfer = lambda batch, _: seen.append(batch) or torch.ones(2, 4)
    make_trainer(ModelCheckpoint("saved"), max_epochs=1).fit(model, data)
    assert seen == [False, False]
