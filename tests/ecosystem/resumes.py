"""Stops, kills and resumes real libraries. ``make test-ecosystem`` runs this file, in an environment of its own."""

# isort: skip_file
from libraries import SETUPS, write_data  # first, for its variables

import json
import os
import signal
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import lightning.pytorch as pl
import lightning_graceful
import pytest
from lightning_graceful.app.check.checksum import checksum

from support.jobs import Fork

# An epoch has 12 batches. A killed run goes on from an autosave, or else from the last epoch's checkpoint.
ENDS = {
    "stop-in-first-epoch": (signal.SIGTERM, (0, 4), "off"),
    "stop-at-epoch-end": (signal.SIGTERM, (0, 11), "off"),
    "stop-in-later-epoch": (signal.SIGTERM, (1, 4), "off"),
    "kill": (signal.SIGKILL, (1, 4), "off"),
    "kill-with-autosave": (signal.SIGKILL, (1, 4), "0.001 ms"),
}
# These do not repeat themselves even unstopped. All others have to be exact, with no warning.
UNSEEDED = {"webdataset-unseeded"}


def note(*entry):
    with open("diary", "a") as file:
        print(json.dumps(entry), file=file)


class Witness(pl.Callback):
    def __init__(self, signum, place):
        self.signum, self.place = signum, place

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        note("batch", trainer.current_epoch, batch_idx, checksum(batch), checksum(pl_module.state_dict()))
        if (trainer.current_epoch, batch_idx) == self.place:
            signal.raise_signal(self.signum)


def live(name, workers, signum=None, place=None, autosave="off"):
    warnings.simplefilter("always")
    warnings.showwarning = lambda text, *_: "not exact" in str(text) and note("warning", str(text))
    lightning_graceful.configure(autosave=autosave)
    pl.seed_everything(0, workers=True)
    model, *loaders = SETUPS[name](workers)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", callbacks=[Witness(signum, place)], **quiet)
    with suppress(SystemExit):
        # Two of the libraries keep objects among their hyperparameters.
        trainer.fit(model, *loaders, ckpt_path="last", weights_only=name not in ("chemprop", "forecasting"))


def read_diary(kind):
    entries = map(json.loads, Path("diary").read_text().splitlines())
    return [tuple(entry[1:]) for entry in entries if entry[0] == kind]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries")
    os.chdir(directory)
    Fork(write_data).result()
    return directory


def enter(directory):
    directory.mkdir()
    os.chdir(directory)


@cache
def stock_batches(root, name, workers):
    enter(root / f"{name}-{workers}")
    Fork(live, name, workers, env={"PL_GRACEFUL": "0"}).result(120)
    return read_diary("batch")


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", SETUPS)
def test_a_resume_is_exact_or_warns_and_runs_every_step(root, name, workers, end):
    expected, (signum, place, autosave) = stock_batches(root, name, workers), ENDS[end]
    assert len(expected) == 36
    enter(root / f"{name}-{workers}-{end}")
    first = Fork(live, name, workers, signum, place, autosave)
    first.wait(120) if signum == signal.SIGKILL else first.result(120)
    before = read_diary("batch")
    assert before[-1][:2] == place
    Fork(live, name, workers, autosave=autosave).result(120)
    after, warned = read_diary("batch")[len(before) :], read_diary("warning")
    lost = 0 if signum == signal.SIGTERM else place[1] + 1 if autosave == "off" else 1
    batches = before[: len(before) - lost] + after
    if name in UNSEEDED:  # it cannot be told from a queue, so the epoch gets a whole pass more; a new epoch needs none
        is_inside_epoch = end not in ("stop-at-epoch-end", "kill")
        more = [(place[0], 12 + number) for number in range(place[1] + 1 - lost)] if is_inside_epoch else []
        assert [batch[:2] for batch in batches] == sorted([batch[:2] for batch in expected] + more)
        assert bool(warned) == is_inside_epoch
    else:
        assert not warned, "; ".join(text for (text,) in warned)
        assert batches == expected
