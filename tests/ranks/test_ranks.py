import os
import signal
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loops import _TrainingEpochLoop

from support.jobs import free_port, wait_for
from support.marks import heavy, heavy_among
from support.ranks import NEW_INTERPRETERS, assert_stopped_together, finish, run, start, torchrun
from support.training import Model, loader, make_trainer

TERMINATED, INTERRUPTED = "SIGTERMException: 143", "KeyboardInterrupt: "
STEP_3 = ["on_before_backward", 3]


PRELOADED = ["preloaded", "preloaded ddp"]
# A stop or a failure goes through every launcher. For the rest, `make test-heavy` has the slow ones.
ALL = [*PRELOADED, *NEW_INTERPRETERS]
LAUNCHERS = [*PRELOADED, *heavy(*NEW_INTERPRETERS)]


def assert_status(ended, launcher, expected):
    """torchrun exits with 1, whether a rank has failed or it was signalled itself."""
    assert ended.status == (1 if launcher == "torchrun" else expected)


def assert_resumes_exactly(launcher, stopped, checkpoint, **plan):
    resumed = run(launcher, resume=checkpoint, seed=7, **plan)
    whole = run("preloaded", **plan)
    assert resumed.status == 0 and "not exact" not in resumed.output
    assert whole.ranks[0]["events"] != whole.ranks[1]["events"]
    for rank, seen in whole.ranks.items():
        assert stopped.ranks[rank]["events"] + resumed.ranks[rank]["events"] == seen["events"]
        assert resumed.ranks[rank]["weights"] == seen["weights"]


@pytest.mark.parametrize("launcher", heavy_among(ALL, "ddp_spawn", "torchrun"))
def test_sigterm_to_one_rank_stops_all_and_resumes_exactly(launcher):
    stopped = run(launcher, workers=1, faults=[[1, *STEP_3, "self SIGTERM"]])
    checkpoint = assert_stopped_together(stopped, TERMINATED)
    assert_status(stopped, launcher, 143)
    assert [str(path.resolve()) for path in Path("saved").glob("interrupted*")] == [checkpoint]
    assert_resumes_exactly(launcher if launcher in PRELOADED else "preloaded ddp", stopped, checkpoint, workers=1)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_sigterm_to_the_launcher(launcher):
    ended = run(launcher, faults=[[0, *STEP_3, "launcher SIGTERM"]])
    assert assert_stopped_together(ended, TERMINATED)
    assert_status(ended, launcher, 143)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_sigterm_to_both_ranks_with_a_setting_from_configure(launcher):
    ended = run(launcher, settings={"checkpoint": False}, faults=[[rank, *STEP_3, "self SIGTERM"] for rank in range(2)])
    assert assert_stopped_together(ended, TERMINATED) is None and not list(Path().rglob("interrupted*"))
    assert_status(ended, launcher, 143)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ctrl_c_to_all_in_uneven_validation(launcher):
    # torchrun's ranks are in sessions of their own, so a terminal's Ctrl+C reaches only torchrun.
    faults = [[0, "on_validation_batch_end", 2, "launcher SIGINT" if launcher == "torchrun" else "group SIGINT"]]
    ended = run(launcher, uneven=True, workers=1, faults=faults)
    assert assert_stopped_together(ended, INTERRUPTED)
    assert_status(ended, launcher, -signal.SIGINT)
    assert ended.output.count("Ctrl+C") == 1 and ended.ranks[0]["events"][-1][0] == "batch"


@pytest.mark.heavy
def test_a_closed_terminal_stops_spawned_ranks_quietly():
    ended = run("ddp_spawn", faults=[[0, *STEP_3, "group SIGHUP"]])
    assert assert_stopped_together(ended, "SIGTERMException: 129")
    assert ended.status == 129 and "resource_tracker" not in ended.output


@pytest.mark.short
@pytest.mark.parametrize(
    "faults",
    [
        *heavy([[0, *STEP_3, "self SIGTERM"]]),
        [[0, *STEP_3, "self SIGTERM"], [1, *STEP_3, "self SIGTERM"]],
        [[1, *STEP_3, "worker SIGTERM"]],
        *heavy([[1, "on_validation_batch_end", 45, "self SIGTERM"]]),
        [[0, "on_validation_batch_end", 39, "self SIGTERM"]],
        [[1, "on_train_epoch_end", 1, "self SIGTERM"]],
    ],
    ids=["rank 0", "both", "a worker", "the longer validation", "the shorter validation", "between epochs"],
)
@pytest.mark.sampled(every=3)
def test_stops_at_other_places(faults):
    plan = {"workers": 1, "uneven": "validation" in faults[0][1], "options": {"accumulate_grad_batches": 2}}
    stopped = run("preloaded", faults=faults, **plan)
    assert_resumes_exactly("preloaded", stopped, assert_stopped_together(stopped, TERMINATED), **plan)


@pytest.mark.heavy
def test_four_ranks_resume_exactly():
    plan = {"devices": 4, "rows": 128}
    stopped = run("preloaded", faults=[[2, *STEP_3, "self SIGINT"]], **plan)
    assert_resumes_exactly("preloaded", stopped, assert_stopped_together(stopped, INTERRUPTED, 4), **plan)


@pytest.mark.parametrize("hook", ["setup", "on_fit_end"])
def test_a_signal_outside_the_loops_reaches_all(hook):
    ended = run("preloaded", faults=[[1, hook, 1, "self SIGTERM"]])
    assert [seen["on_exception"] for seen in ended.ranks.values()] == [[TERMINATED]] * 2
    assert (ended.launcher["report"]["reason"], ended.launcher["report"]["checkpoint"]) == ("terminated", None)


@pytest.mark.filterwarnings("ignore:the world size was 2")
@pytest.mark.parametrize("devices", [1, 3])
def test_another_world_size_warns_and_goes_on(devices):
    checkpoint = assert_stopped_together(run("preloaded", faults=[[0, *STEP_3, "self SIGINT"]]), INTERRUPTED)
    resumed = run("preloaded", resume=checkpoint, devices=devices)
    assert resumed.status == 0 and resumed.output.count(f"world size was 2 and is now {devices}") == 1


def assert_failed_together(ended, failing, reason, status=1):
    assert ended.status == status
    for rank in {0, 1} - {failing}:
        (exception,) = ended.ranks[rank]["on_exception"]
        assert exception.startswith(f"RankFailedError: rank {failing} failed: ") and reason in exception
        assert ended.ranks[rank]["on_train_end"] == 1


@pytest.mark.parametrize("launcher", heavy_among(ALL, "ddp"))
def test_one_rank_raises_and_hooks_use_collectives(launcher):
    failing = ALL.index(launcher) % 2
    ended = run(launcher, workers=1, on_exception_checkpoint=True, faults=[[failing, *STEP_3, "raise"]])
    assert_failed_together(ended, failing, "ValueError: the original error")
    assert ended.ranks[failing]["on_exception"] == ["ValueError: the original error"]
    assert 'raise ValueError("the original error")' in ended.output
    assert [path.name for path in Path().rglob("interrupted*")] == ["interrupted-epoch=0-step=2.ckpt"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("killed", [0, 1])
def test_one_rank_is_killed(launcher, killed):
    is_first = killed == 0 and launcher in ("ddp", "preloaded ddp")
    job = start(launcher, workers=1, faults=[[killed, *STEP_3, "self SIGKILL"]])
    wait_for(Path(f"rank{1 - killed}.json").exists, 100)  # under ddp, rank 1 outlives the job's first process
    assert_failed_together(finish(job), killed, "its process", -signal.SIGKILL if is_first else 1)
    assert [path.name for path in Path().rglob("interrupted*")] == ["interrupted-epoch=0-step=2.ckpt"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_rank_loses_a_worker(launcher):
    ended = run(launcher, workers=1, faults=[[1, *STEP_3, "worker SIGKILL"]])
    assert_failed_together(ended, 1, "DataLoader worker")


@pytest.mark.short
@pytest.mark.parametrize("hook", ["setup", "on_validation_batch_end", "on_fit_end"])
def test_a_failure_at_other_places(hook):
    ended = run("preloaded", faults=[[1, hook, 1, "raise"]])
    assert ended.ranks[0]["on_exception"] == ["RankFailedError: rank 1 failed: ValueError: the original error"]
    assert ended.output.rstrip().endswith("ValueError: the original error")


def test_the_same_error_on_all_ranks_leaves_the_process_group_usable():
    ended = run("preloaded ddp", then_test=True, faults=[[rank, *STEP_3, "raise"] for rank in range(2)])
    assert ended.status == 0 and ended.output.count("tested") == 2
    assert [seen["gathered"] for seen in ended.ranks.values()] == [[2, 2]] * 2


def test_a_hook_that_fails_on_one_rank_releases_the_other():
    ended = run("preloaded", faults=[[0, *STEP_3, "self SIGINT"], [1, "on_exception", 1, "raise"]])
    assert ended.launcher["report"]["checkpoint"]
    assert [(seen["on_exception"], seen["on_train_end"]) for seen in ended.ranks.values()] == [([INTERRUPTED], 1)] * 2


def test_rank_timeout_is_the_hard_deadline():
    os.environ["PL_GRACEFUL_RANK_TIMEOUT"] = "2"
    ended = run("preloaded", workers=1, faults=[[0, *STEP_3, "hang in C"], [1, *STEP_3, "raise"]])
    assert ended.status == 1 and "within rank_timeout (2 s)" in ended.output and "the original error" in ended.output


def test_a_rank_that_dies_outside_any_collective_is_not_waited_for():
    os.environ["PL_GRACEFUL_RANK_TIMEOUT"] = "3"
    ended = run("preloaded", faults=[[1, "teardown", 1, "self SIGKILL"]])
    assert "rank 1 failed" in ended.ranks[0]["on_exception"][0]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_second_press_on_the_launcher_frees_a_hung_rank(launcher):
    job = start(launcher, faults=[[1, *STEP_3, "hang"]])
    wait_for(Path("hanging").exists, 100)
    job.signal(signal.SIGINT)
    wait_for(lambda: "Ctrl+C" in job.printed())
    time.sleep(1.1)  # a press within a second of the last does not count
    job.signal(signal.SIGINT)
    ended = finish(job)
    assert [(seen["on_exception"], seen["on_train_end"]) for seen in ended.ranks.values()] == [([INTERRUPTED], 1)] * 2
    assert ended.launcher["report"]["checkpoint"] is None


@pytest.mark.heavy
def test_ctrl_c_while_ddp_starts_its_children():
    job = start("ddp")
    wait_for(lambda: "Initializing distributed" in job.printed(), 100)
    job.signal(signal.SIGINT, group=True)
    assert finish(job).status == -signal.SIGINT


@pytest.mark.heavy
def test_two_torchrun_nodes_stop_together():
    shared = ["--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    plan = {"devices": 1, "nodes": 2, "faults": [[1, *STEP_3, "launcher SIGTERM"]]}
    nodes = [torchrun(*shared, f"--node-rank={node}", **plan) for node in range(2)]
    assert assert_stopped_together([finish(node) for node in nodes][-1], TERMINATED)


@pytest.mark.skipif(not hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor"), reason="stock has no broadcast yet")
@pytest.mark.fault("exit code 9")
def test_a_step_has_no_collective_but_the_gradients():
    def forbid(*args):
        for name in ("broadcast", "barrier", "all_reduce", "all_gather"):
            setattr(torch.distributed, name, lambda *args, **kwargs: os._exit(9))

    class Quiet(Model):
        def training_step(self, batch):
            return self.loss(batch)

    hooks = LambdaCallback(on_train_epoch_start=forbid)
    trainer = make_trainer(hooks, strategy="ddp_fork", devices=2, max_epochs=1, enable_checkpointing=False)
    trainer.fit(Quiet(), loader(64))
    assert trainer.state.finished


class SignalsAsItIsPickled(Exception):
    """torch's launcher sends SIGTERM to the other ranks once one has exited, which may be at this very moment."""

    def __reduce__(self):
        signal.raise_signal(signal.SIGTERM)
        return super().__reduce__()


def test_a_signal_after_a_ranks_call_does_not_lose_how_it_ended():
    def fail(*args):
        raise SignalsAsItIsPickled

    trainer = make_trainer(LambdaCallback(on_train_batch_end=fail), strategy="ddp_fork", devices=2)
    with pytest.raises(SignalsAsItIsPickled):
        trainer.fit(Model(), loader())
