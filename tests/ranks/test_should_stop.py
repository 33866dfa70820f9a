"""``trainer.should_stop`` on two ranks."""

import json
from pathlib import Path

import pytest
import pytorch_lightning as pl

from support.jobs import in_new_process
from support.training import Model, Spy, loader, make_trainer, weights


class Button(Spy):
    """Sets ``should_stop`` to ``value`` in the ``nth`` call of ``hook``, for each of ``presses``."""

    def __init__(self, ranks, presses):
        super().__init__()
        self.ranks, self.presses = ranks, presses

    def called(self, hook, trainer):
        super().called(hook, trainer)
        for *place, value in self.presses:
            if place == [hook, self.calls[hook]] and (trainer.global_rank in self.ranks or not value):
                trainer.should_stop = value
        if hook == "teardown":
            seen = {"step": trainer.global_step, "calls": self.calls, "weights": weights(trainer.lightning_module)}
            Path(f"rank{trainer.global_rank}").write_text(json.dumps(seen))


def fit(ranks, *presses, **options):
    pl.seed_everything(0)
    trainer = make_trainer(Button(ranks, presses), strategy="ddp_fork", devices=2, **{"max_epochs": 50} | options)
    trainer.fit(Model(), loader(64), loader())
    assert trainer.state.finished
    first, second = (json.loads(Path(f"rank{rank}").read_text()) for rank in range(2))
    assert first == second
    return first


@pytest.mark.fault("still running after|op.preamble.length|SIGABRT")
@pytest.mark.parametrize(
    ("rank", "hook", "nth", "step", "accumulation"),
    [
        (0, "on_train_batch_end", 3, 3, 1),
        (1, "on_train_batch_start", 6, 2, 3),
        (1, "on_validation_end", 1, 8, 1),
        (0, "on_train_epoch_end", 2, 16, 1),
    ],
)
def test_one_rank_stops_both(rank, hook, nth, step, accumulation):
    assert step <= fit([rank], (hook, nth, True), accumulate_grad_batches=accumulation)["step"] <= step + 1


@pytest.mark.parametrize(
    ("hook", "nth", "options"),
    [
        ("on_train_start", 1, {}),
        ("on_train_batch_end", 3, {"accumulate_grad_batches": 2}),
        ("on_validation_end", 1, {"val_check_interval": 3}),
        ("on_train_epoch_end", 1, {}),
        ("on_train_batch_end", 3, {"min_steps": 10}),
    ],
    ids=str,
)
@pytest.mark.sampled(every=3)
def test_all_ranks_at_once_stop_where_stock_does(hook, nth, options):
    stock = in_new_process(fit, [0, 1], (hook, nth, True), env={"PL_GRACEFUL": "0"}, **options)
    assert fit([0, 1], (hook, nth, True), **options) == stock


def test_it_can_be_taken_back_and_set_again():
    presses = [("on_train_batch_end", nth, value) for nth, value in [(2, True), (6, False), (20, True)]]
    assert fit([1], *presses, min_steps=10)["step"] in (20, 21)
