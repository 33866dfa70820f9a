"""A new kind of state is one part, and one line that registers it."""

import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
from lightning_graceful import configure, last_report
from lightning_graceful.lightning.following.components import Components
from lightning_graceful.state.component import Component
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import in_new_process, signal_self
from support.training import At, Model, loader, make_trainer, raiser


def total():
    return int(os.environ.get("TOTAL", 0))


class Total(Component):
    """An environment variable, which no other part sees. It saves what training has added."""

    def take_baseline(self):
        self.first = total()

    def freeze(self, place):
        added = total() - self.first
        return lambda saving: added

    def load_state_dict(self, state, notes):
        os.environ["TOTAL"] = str(self.first + state)


class Adding(pl.Callback):
    def on_train_start(self, trainer, pl_module):
        os.environ["TOTAL"] = "1000"

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        os.environ["TOTAL"] = str(total() + 1)

    def on_train_end(self, trainer, pl_module):
        Path(f"total-{trainer.global_rank}").write_text(str(total()))


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    make = Components.__init__

    def make_with_total(self, run):
        make(self, run)
        self.all["total"] = Total()

    monkeypatch.setattr(Components, "__init__", make_with_total)


def live(*callbacks, saver=(), autosave="off", **options):
    configure(autosave=autosave, checkpoint=autosave == "off" and not saver)  # so that only that kind of file is left
    trainer = make_trainer(Adding(), *callbacks, ModelCheckpoint("saved", **dict(saver)), max_steps=8, **options)
    try:
        trainer.fit(Model(), loader(64), ckpt_path="last")
    except (KeyboardInterrupt, ValueError):
        return last_report(trainer).step
    return None


def totals():
    return [int(path.read_text()) for path in sorted(Path().glob("total-*"))]


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (signal_self, {}),
        (raiser(ValueError()), {"autosave": "0.001 ms"}),
        (raiser(ValueError()), {"saver": {"every_n_train_steps": 2}}),
    ],
    ids=["stop", "autosave", "ordinary"],
)
def test_it_travels_in_every_kind_of_checkpoint(fault, options):
    assert in_new_process(lambda: live(At("on_before_backward", fault, nth=4), **options)) in (3, 4)
    assert totals() == [1004]
    assert in_new_process(lambda: live(**options)) is None
    assert totals() == [1008]


@pytest.mark.filterwarnings("ignore:the world size was 1")
@pytest.mark.parametrize(("is_of_one_rank", "expected"), [(True, [1008, 1005]), (False, [1008, 1008])])
def test_it_says_whether_a_further_rank_gets_it(is_of_one_rank, expected):
    Total.is_of_one_rank = is_of_one_rank
    assert in_new_process(live, At("on_before_backward", lambda: signal_self(signal.SIGINT), nth=3)) == 3
    in_new_process(lambda: live(strategy="ddp_fork", devices=2))
    assert totals() == expected
