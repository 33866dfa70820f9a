"""The same command after a rank was killed, and the other one has saved."""

import os

import pytest

from support.cases import Case
from support.reruns import assert_agree, disturbed, undisturbed

CASE = Case(loaders=[("shuffled", 24)], trainer={"max_epochs": 2}, ranks=2, auto_resume=True, autosave=True)
BEFORE_THE_FOURTH_BATCH, BEFORE_THE_FOURTH_STEP = 11, 12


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
