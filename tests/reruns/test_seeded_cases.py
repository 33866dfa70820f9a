"""A few of the trials that ``make configurations`` and ``make soak`` run by the hundred."""

import pytest

from support.marks import heavy
from support.reruns import configuration_trial, crash_trial


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.short), 1, 138, *heavy(*range(2, 10))])
def test_stock_undisturbed_and_resumed_runs_agree(seed):
    assert configuration_trial(seed) == "exact"


@pytest.mark.parametrize("seed", [*heavy(0, 40), 1, 2, 3])
@pytest.mark.sampled(every=2)
def test_several_crashes_in_a_row(seed):
    assert crash_trial(seed) == "exact"


@pytest.mark.heavy
def test_all_ranks_reload_their_loaders_after_a_survivors_save():
    """Rank 0 is killed in a run whose loaders depend on an attribute that training changes."""
    assert crash_trial(148) == "not exact, and warned of a rank's death"
