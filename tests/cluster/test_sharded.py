"""`make test-sharded` runs all of these, and `make test` one."""

import io
import os
import shutil
import signal
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning_graceful.storage.peek import Damaged, peek

from support.jobs import JobFailed, signal_self
from support.training import raiser

if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
    pytest.skip("FSDP2 is public from torch 2.6", allow_module_level=True)

from sharded import STRATEGIES, Plan, live, prepare_deepspeed, start

SHARDED = [name for name in STRATEGIES if name != "ddp"]
DIRECTORIES = [name for name in SHARDED if "one file" not in name]
IN_STEP = ("on_before_backward", 8, signal.SIGTERM)
IN_VALIDATION = ("on_validation_batch_end", 1, signal.SIGTERM)
STOPS = {
    "a step": {"fault": IN_STEP},
    "a validation": {"fault": IN_VALIDATION},
    "an accumulation": {"fault": IN_STEP, "trainer": {"accumulate_grad_batches": 3}},
    "a validation in an accumulation": {
        "fault": IN_VALIDATION,
        "trainer": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    },
    "a manual step": {"fault": IN_STEP, "manual_every": 1},
    "a manual accumulation": {"fault": ("on_before_backward", 7, signal.SIGTERM), "manual_every": 3},
}
EVERY_STEP = {"save_last": True, "every_n_train_steps": 1, "save_top_k": 0}


@pytest.fixture(autouse=True)
def _imports(request):
    if "deepspeed" in request.node.name:
        assert find_spec("deepspeed"), "`make test-sharded` installs DeepSpeed"
        prepare_deepspeed()


def assert_goes_on_exactly(plan, earlier=None):
    """The losses are those of a run that nobody disturbs, and follow right on the ``earlier`` lives'."""
    plan = replace(plan, fault=None)
    lives = live(plan)
    for rank, (life, whole) in enumerate(zip(lives, live(plan, "reference"), strict=True)):
        before = earlier[rank].losses if earlier else whole.losses[: -len(life.losses)]
        assert before and life.losses and before + life.losses == whole.losses
    return lives[0]


def check_stop(strategy, stop):
    plan = Plan(strategy, **STOPS[stop])
    first = live(plan)
    assert first[0].saved and not [life.failed_steps for life in first if life.failed_steps]
    assert not assert_goes_on_exactly(plan, first).warned


def test_fsdp2_stopped_in_a_manual_accumulation_resumes_exactly():
    check_stop("fsdp2", "a manual accumulation")


@pytest.mark.sharded
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("strategy", SHARDED)
def test_a_stop_resumes_exactly(strategy, stop):
    if strategy == "fsdp1" and "manual" in stop:  # which cannot save between two steps in stock either
        stock = Plan(strategy, manual_every=1, saver={"every_n_train_steps": 2}, env={"PL_GRACEFUL": "0"})
        with pytest.raises(JobFailed, match="to be IDLE"):
            live(stock, "stock")
        assert "to be IDLE" in live(Plan(strategy, **STOPS[stop]))[0].failed_steps[0]
    else:
        check_stop(strategy, stop)


def kill(plan):
    assert [rank.wait() for rank in start(plan)][1] == -signal.SIGKILL


@pytest.mark.sharded
@pytest.mark.parametrize("strategy", SHARDED)
def test_a_newer_ordinary_checkpoint_wins_over_a_stop_checkpoint_and_is_exact(strategy):
    plan = Plan(strategy, ("on_before_backward", 2, signal.SIGTERM), saver={"every_n_train_steps": 4})
    live(plan)
    kill(replace(plan, fault=("on_before_backward", 8, signal.SIGKILL)))
    life = assert_goes_on_exactly(plan)
    assert (life.source, life.losses[0][0], life.warned) == ("epoch=1-step=8.ckpt", 8, [])


@pytest.mark.sharded
@pytest.mark.parametrize("strategy", SHARDED)
def test_an_autosave_is_exact(strategy):
    plan = Plan(strategy, ("on_before_backward", 9, signal.SIGKILL), env={"PL_GRACEFUL_AUTOSAVE": "0.001"})
    kill(plan)
    life = assert_goes_on_exactly(plan)
    assert life.losses[0][0] >= 6 and not life.warned


def die_in_next_save():
    """Rank 1, once it has begun to write its shard."""

    def save_and_die(value, file, *args, **kwargs):
        save(value, file, *args, **kwargs)
        if not isinstance(file, io.BytesIO):
            signal_self(signal.SIGKILL)

    save, torch.save = torch.save, save_and_die


@pytest.mark.sharded
@pytest.mark.parametrize("name", ["last", "new"])
@pytest.mark.parametrize("strategy", DIRECTORIES)
def test_a_save_that_is_cut_short_is_not_chosen_and_blocks_nothing(strategy, name):
    saver = EVERY_STEP if name == "last" else {"every_n_train_steps": 1}
    plan = Plan(strategy, ("on_before_backward", 5, die_in_next_save), saver=saver)
    kill(plan)
    assert name == "last" or Path("saved/epoch=0-step=5.ckpt").exists()
    life = assert_goes_on_exactly(plan)
    assert life.losses[0][0] == 4 and len(life.warned) == (name == "new")
    assert not list(Path("saved").glob(".*.partial"))
    assert peek(f"saved/{'last' if name == 'last' else 'epoch=1-step=12'}.ckpt")["global_step"] == 12


@pytest.mark.sharded
@pytest.mark.parametrize("strategy", DIRECTORIES)
def test_a_directory_is_whole_only_with_every_ranks_files(strategy):
    live(Plan(strategy, saver=EVERY_STEP, trainer={"max_steps": 1}))
    assert peek("saved/last.ckpt")["global_step"] == 1
    parts = [path for path in Path("saved/last.ckpt").rglob("*") if path.is_file() and path.suffix != ".py"]
    for part, damage in [(part, damage) for part in parts for damage in (os.unlink, lambda p: os.truncate(p, 0))]:
        shutil.copytree("saved/last.ckpt", "copy", dirs_exist_ok=True)
        damage("copy" / part.relative_to("saved/last.ckpt"))
        with pytest.raises(Damaged):
            peek("copy")


@pytest.mark.sharded
@pytest.mark.parametrize("stop", ["a validation in an accumulation", "a manual step", "a manual accumulation"])
def test_large_gradients_are_not_gathered_under_ddp(stop):
    plan = Plan("ddp", width=500_000, **STOPS[stop])
    first = live(plan)
    weights = 4 * 17 * plan.width
    assert os.path.getsize(first[0].saved) < 3.01 * weights  # with Adam's two moments
    assert not assert_goes_on_exactly(plan, first).warned


@pytest.mark.sharded
@pytest.mark.parametrize("strategy", ["fsdp2", "tensor parallel", "fsdp1", "deepspeed 1", "deepspeed 3"])
def test_an_error_is_saved_only_if_all_ranks_have_it(strategy):
    hook = "on_train_batch_end" if strategy.startswith(("fsdp1", "deepspeed")) else "on_before_backward"
    plan = Plan(strategy, (hook, 8, raiser(ValueError())))
    assert not any(life.saved for life in live(plan, "alone")) and not list(Path().glob("alone/*"))
    failed = live(replace(plan, victims="01"))
    assert all(life.saved for life in failed)
    if hook == "on_before_backward":  # that step is done again
        failed = [replace(life, losses=life.losses[:-1]) for life in failed]
    assert not assert_goes_on_exactly(plan, failed).warned
