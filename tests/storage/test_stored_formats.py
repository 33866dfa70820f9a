"""What this version has stored, kept as it was written. Later versions have to continue it."""

import json
import shutil
import warnings

import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import ROOT
from support.scripts import STATE, fit, life
from support.training import Model

FIXTURE = ROOT / "tests/fixtures/format-3"


class Collecting(Model):
    def __init__(self):
        super().__init__()
        self.rows = []

    def on_train_batch_start(self, batch, batch_idx):
        self.rows.append(batch[:, 0].tolist())


def collected(*callbacks):
    """The fixture is this run, killed after step 7, and its rows if nobody kills it."""
    model = Collecting()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted = fit(ModelCheckpoint("ckpt", every_n_train_steps=3), *callbacks, model=lambda: model, resume="last")
    return fitted.began, model.rows, [str(each.message) for each in caught if "not exact" in str(each.message)]


def test_an_ordinary_checkpoint_of_format_3_continues_with_its_record_and_state():
    shutil.copytree(FIXTURE / "ckpt", "ckpt"), shutil.copytree(FIXTURE / "state", STATE)
    assert torch.load("ckpt/epoch=1-step=6.ckpt", weights_only=True)["lightning_graceful"]["format"] == 3
    assert life(collected).result == (6, json.loads((FIXTURE / "rows.json").read_text()), [])
    assert not STATE.exists()
