"""The same command after a rank was killed, and the other one has saved."""

import os
from dataclasses import replace

import pytest

from support.cases import Case
from support.reruns import assert_agree, disturbed, undisturbed

CASE = Case(loaders=[("shuffled", 24)], trainer={"max_epochs": 2}, ranks=2, auto_resume=True, autosave=True)
BEFORE_THE_FOURTH_BATCH, BEFORE_THE_FOURTH_STEP, BEFORE_THE_THIRD_EPOCH = 11, 12, 45


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.heavy)])
def test_a_survivor_that_is_further_keeps_the_step_the_version_and_the_place_in_the_data(victim):
    result = disturbed(CASE, [("kill", BEFORE_THE_FOURTH_STEP, victim)])
    ((warning,),) = result.entries("warning")
    assert result.entries("start") == [[0], [4]] and os.listdir("disturbed/logs/lightning_logs") == ["version_0"]
    assert f"state of rank {victim}" in warning and "other batches" not in warning


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.heavy), 1])
def test_an_exact_file_of_the_same_step_goes_before_the_survivors(victim):
    result = disturbed(CASE, [("kill", BEFORE_THE_FOURTH_BATCH, victim)])
    assert result.entries("start") == [[0], [3]] and not result.entries("warning")
    assert_agree(result, undisturbed(CASE, is_stock=True))


def test_the_epoch_that_lightning_gives_a_validations_sampler_does_not_make_it_other_data():
    case = replace(CASE, trainer={"max_epochs": 3})
    result = disturbed(case, [("kill", BEFORE_THE_THIRD_EPOCH, 1)])
    assert result.entries("start") == [[0], [12]] and not result.entries("warning")
    assert_agree(result, undisturbed(case, is_stock=True))
