"""After an error, the same script goes on from the last finished step, as if nothing had happened."""

import pytest
import pytorch_lightning as pl
from packaging.version import Version

from support.random_errors import Fault, Fetching, Manual, Setup, differences, error_trial, lost_rank_trial, run

ACCUMULATING = Setup(options={"accumulate_grad_batches": 3})
TWO = Setup(ranks=2)


def assert_resumes_exactly(setup, fault):
    whole, failed, resumed = run(setup, directory="whole"), run(setup, fault), run(setup)
    assert all(each.error for each in failed) and len({each.checkpoint for each in failed} - {None}) == 1
    assert resumed[0].began_at == max(each.failed_at for each in failed) > 0
    assert not resumed[0].warnings and not differences(resumed, whole)


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("site", "nth"),
    [
        ("step", 9),
        heavy("step", 6),
        heavy("step", 7),
        ("sample", 45),
        heavy("batch start", 3),
        heavy("backward", 4),
        heavy("before optimizer", 8),
        ("module's batch end", 8),
        heavy("batch end", 6),
        heavy("logger", 2),
        ("logger", 5),
        heavy("validation", 2),
        ("validation end", 1),
        ("epoch end", 1),
        heavy("epoch end", 2),
        heavy("epoch start", 2),
        heavy("train end", 1),
    ],
)
def test_at_each_place(site, nth):
    assert_resumes_exactly(Setup(), Fault(site, nth))


@pytest.mark.parametrize(
    ("setup", "site", "nth"),
    [
        (Setup(workers=2, options={"accumulate_grad_batches": 6}), "backward", 12),
        heavy(ACCUMULATING, "backward", 5),
        heavy(ACCUMULATING, "step", 5),
        heavy(Setup(data="two"), "step", 12),  # NumPy has a normal draw's second number at hand
        heavy(ACCUMULATING, "before optimizer", 2),
        heavy(ACCUMULATING, "batch end", 5),
        heavy(Setup(data="stream"), "step", 9),
        heavy(Setup(data="stateful"), "step", 9),
        heavy(Setup(data="two"), "sample", 22),
        (Setup(options={"max_steps": 5}), "epoch end", 1),  # an epoch that is cut short steps no plateau scheduler
        heavy(Setup(model=Manual), "backward", 4),
        heavy(Setup(model=Fetching), "step", 4),
        # After a step that has raised StopIteration.
        (Setup(Fetching, "stream", options={"val_check_interval": 3}), "validation", 7),
        heavy(Setup(Fetching, "stream", options={"val_check_interval": 4, "check_val_every_n_epoch": None}), "step", 8),
        heavy(Setup(saves={"save_on_exception": True, "save_last": True}), "step", 9),
    ],
)
def test_with_other_loops_and_data(setup, site, nth):
    assert_resumes_exactly(setup, Fault(site, nth))


@pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="validation by the clock is new in 2.6")
@pytest.mark.parametrize(("site", "nth"), [("validation", 8), heavy("step", 9), heavy("validation end", 3)])
def test_with_validation_by_the_clock(site, nth):
    assert_resumes_exactly(Setup(options={"val_check_interval": {"microseconds": 1}}), Fault(site, nth))


@pytest.mark.parametrize(
    ("setup", "fault"),
    [
        (TWO, Fault("batch end", 8, rank=1)),
        heavy(TWO, Fault("step", 8, rank=1)),
        heavy(TWO, Fault("step", 8, rank=None)),
        heavy(TWO, Fault("sample", 10, rank=0)),
        heavy(TWO, Fault("logger", 2, rank=0)),
        heavy(TWO, Fault("validation", 1, rank=1)),
        heavy(Setup(ranks=2, options={"accumulate_grad_batches": 3}), Fault("backward", 5, rank=1)),
        heavy(Setup(ranks=3), Fault("step", 3, rank=2)),
    ],
)
def test_on_ranks(setup, fault):
    assert_resumes_exactly(setup, fault)


@pytest.mark.parametrize(
    ("victim", "site", "nth", "step"), [(0, "validation", 3, 12), heavy(1, "step", 9, 8), heavy(1, "epoch end", 1, 6)]
)
def test_the_survivor_of_a_killed_rank_saves_and_the_resume_warns(victim, site, nth, step):
    survivor = run(TWO, Fault(site, nth, rank=victim, kills=True))[1 - victim]
    assert "RankFailedError" in survivor.error and f"Saved {survivor.checkpoint}" in survivor.output
    resumed = run(TWO)[0]
    assert resumed.began_at == step and len(resumed.warnings) == 1 and f"state of rank {victim}" in resumed.warnings[0]


@pytest.mark.parametrize("seed", [24, *range(12), 510, 689, 835])
@pytest.mark.sampled(every=20)
def test_at_random_lines(seed):
    assert error_trial(seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.heavy
def test_at_random_lines_of_a_rank(seed):
    assert lost_rank_trial(seed)
