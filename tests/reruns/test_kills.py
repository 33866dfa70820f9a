"""A run is killed at each place in turn, and the same command has to end as if it never was."""

import os
from dataclasses import replace
from itertools import product

import pytest

from support.cases import Case
from support.lives import Life, Witness
from support.reruns import assert_exact, disturbed, undisturbed

SHORT = Case(loaders=[("shuffled", 6)], trainer={"max_epochs": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0})
CASES = {
    "by steps": replace(SHORT, checkpoint={"every_n_train_steps": 2, "save_last": True}),
    "autosave": replace(SHORT, checkpoint=None, auto_resume=True, autosave=True),
    "by epochs": replace(SHORT, auto_resume=True, habits=["collects", "decays"]),
    "top two": replace(
        SHORT,
        trainer=SHORT.trainer | {"val_check_interval": 1},
        checkpoint={"dirpath": "saved", "monitor": "val_loss", "save_top_k": 2, "save_last": True},
    ),
    "link": replace(SHORT, checkpoint={"dirpath": "saved", "save_last": "link"}),
    "two ranks": replace(SHORT, loaders=[("shuffled", 12)], ranks=2, auto_resume=True, autosave=True),
}
KINDS = ("kill", "error", "kill at file", "kill in write")


@pytest.mark.parametrize(
    ("name", "kind", "every"),
    [("by steps", "kill", 5), *(pytest.param(*each, 1, marks=pytest.mark.heavy) for each in product(CASES, KINDS))],
)
def test_killed_in_every_hook_and_at_every_change_to_a_file(name, kind, every):
    case = CASES[name]
    if case.ranks > 1:  # a survivor's file would be further than the autosave, and warn; `tests/errors` has those
        os.environ["PL_GRACEFUL_CHECKPOINT"] = "0"
    stock, whole = undisturbed(case, is_stock=True), undisturbed(case)
    places, rank = (whole.hooks, case.ranks - 1) if kind in ("kill", "error") else (whole.changes, 0)
    resumed_from = set()
    for nth in range(1, places + 1, every):
        resumed_from.update(step for (step,) in assert_exact(case, [(kind, nth, rank)], stock).entries("start"))
    assert len(resumed_from) > 1


@pytest.mark.parametrize("filename", [None, "only"])
def test_a_rank_that_dies_as_the_others_save_leaves_a_file_that_says_so(filename):
    def die(callback, trainer, *_):
        if Life.current.kind and trainer.global_step == 2:
            Life.current.strike("on_save_checkpoint")

    Witness.on_save_checkpoint = die
    checkpoint = {"dirpath": "saved", "filename": filename, "every_n_train_steps": 1, "enable_version_counter": False}
    got = disturbed(replace(SHORT, loaders=[("shuffled", 16)], ranks=2, checkpoint=checkpoint), [("kill", None, 1)])
    assert got.entries("start") == [[0], [2]]
    assert "lacks the random generators and other state of rank 1" in got.entries("warning")[-1][0]
    for rank in (0, 1):
        assert [batch[:2] for batch in got.entries("batch", rank)] == [[epoch, n] for epoch in (0, 1) for n in range(4)]
