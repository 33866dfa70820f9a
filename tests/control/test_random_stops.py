"""A few of the trials that ``benchmarks/soak.py`` runs by the hundred."""

import pytest

from support.random_stops import ranks_trial, soak_trial, ten_workers_trial


def outcomes(trial, at_least):
    """Each trial checks itself. The load moves its signal, so it can take more to get one that saves."""
    yield from [trial(seed) for seed in range(at_least)]
    yield from map(trial, range(at_least, 20))


def test_group_sigints_to_a_ten_worker_job():
    assert "saved" in outcomes(ten_workers_trial, 4)


def test_stops_that_are_resumed():
    assert "saved and resumed" in outcomes(soak_trial, 5)


@pytest.mark.parametrize("seed", [59, 100])
@pytest.mark.sampled(every=2)
def test_ten_worker_seeds_that_have_failed(seed):
    assert ten_workers_trial(seed)


@pytest.mark.parametrize("seed", [468, 764])
@pytest.mark.heavy
def test_soak_seeds_that_have_failed(seed):
    assert soak_trial(seed)


def test_stops_on_random_ranks():
    assert [ranks_trial(seed) for seed in range(3)][:2] == ["2 ranks saved together", "4 ranks saved together"]
