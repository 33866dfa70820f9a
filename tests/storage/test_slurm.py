import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

from support.jobs import Fork, free_port, in_new_process, output, signal_group, signal_self, wait_for
from support.ranks import assert_stopped_together, finish, run_here
from support.training import At, Model, loader, make_trainer, weights

pytestmark = pytest.mark.short


def enter_job(scontrol="", tasks=1):
    """The mock notes its arguments, and which checkpoints exist when it is called."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text(f'#!/bin/sh\necho "$@" $(ls | grep hpc_ckpt) >> requests\n{scontrol}\n')
    Path("bin/scontrol").chmod(0o755)
    os.environ.update(PATH=f"{Path('bin').resolve()}:{os.environ['PATH']}", MASTER_PORT=str(free_port()))
    os.environ.update(SLURM_JOB_ID="4242", SLURM_JOB_NAME="train", SLURM_NTASKS=str(tasks), SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS_PER_NODE=str(tasks), SLURM_PROCID="0", SLURM_LOCALID="0")


def requests():
    return Path("requests").read_text().splitlines() if Path("requests").exists() else []


def train(*callbacks, seed=0, signal_in_step=None, ckpt_path=None, **options):
    def signal_inside(optimizer, *args):
        if trainer.global_step == signal_in_step:
            signal_group(signal.SIGUSR1)

    pl.seed_everything(seed)
    model, trainer = Model(), make_trainer(*callbacks, **options)
    optimizer = model.configure_optimizers()
    optimizer.register_step_post_hook(signal_inside)
    model.configure_optimizers = lambda: optimizer
    try:
        trainer.fit(model, loader(noisy=True, shuffle=True, num_workers=1), ckpt_path=ckpt_path)
    except SIGTERMException as stop:
        assert stop.code == 143 and model.calls["on_train_end"] == 1
    return weights(model), last_report(trainer)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_the_requeue_signal_saves_between_steps_requeues_once_and_resumes_exactly(checkpointing):
    whole, _ = in_new_process(train)
    enter_job()
    again = At("on_exception", lambda: (signal_group(signal.SIGUSR1), signal_group(signal.SIGTERM)))
    _, report = in_new_process(train, again, signal_in_step=2, enable_checkpointing=checkpointing)
    assert requests() == ["requeue 4242 hpc_ckpt_1.ckpt"]
    assert (report.signal, report.step) == ("SIGUSR1", 3) and torch.load(report.checkpoint)["global_step"] == 3
    assert {step.outcome for step in report.steps} == {"done"}
    assert in_new_process(train, seed=5, enable_checkpointing=checkpointing)[0] == whole


def test_scancel_requeues_nothing_and_its_newer_checkpoint_wins():
    whole, _ = in_new_process(train)
    enter_job()
    in_new_process(train, signal_in_step=1)
    _, report = in_new_process(train, At("on_train_batch_end", lambda: signal_group(signal.SIGTERM), nth=3))
    assert len(requests()) == 1 and report.checkpoint.endswith("interrupted-epoch=1-step=5.ckpt")
    counter = At(None, None)
    assert train(counter, seed=5)[0] == whole and counter.calls["on_train_batch_end"] == 3


def test_a_failed_scontrol_is_reported():
    enter_job("echo 'Requested operation is presently disabled' >&2; exit 1")
    os.environ.update(SLURM_ARRAY_JOB_ID="4240", SLURM_ARRAY_TASK_ID="2")
    _, report = train(signal_in_step=1)
    assert [step.name for step in report.steps if step.error] == ["requeue job"] and Path(report.checkpoint).exists()
    assert "`scontrol requeue 4240_2` failed with status 1: Requested operation is presently disabled" in output()


def test_the_configured_signal_is_used_and_an_early_one_saves_nothing():
    enter_job()
    trainer = make_trainer(
        At("setup", lambda: signal_self(signal.SIGHUP)), plugins=[SLURMEnvironment(requeue_signal=signal.SIGHUP)]
    )
    with pytest.raises(SIGTERMException):
        trainer.fit(Model(), loader())
    assert requests() == ["requeue 4242"]


def test_two_tasks_requeue_once():
    def srun(**plan):
        def task(rank):
            os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
            run_here(plan)

        os.environ["MASTER_PORT"] = str(free_port())
        return [finish(job) for job in [Fork(task, rank) for rank in range(2)]][-1]

    enter_job(tasks=2)
    whole = srun()
    assert_stopped_together(srun(faults=[[1, "on_before_backward", 3, "self SIGUSR1"]]), "SIGTERMException: 143")
    assert requests() == ["requeue 4242 hpc_ckpt_1.ckpt"]
    assert srun(seed=5).launcher["weights"] == whole.launcher["weights"]


def counting(**options):
    counter = At(None, None)
    return train(counter, **options)[0], counter.calls["on_train_batch_end"]


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_a_job_comes_back_from_its_own_requeue_and_from_an_outside_one(ckpt_path):
    whole, _ = in_new_process(train)
    enter_job()
    terminated = At("on_train_batch_end", lambda: signal_group(signal.SIGTERM), nth=2)
    for restarts, (callbacks, step) in enumerate([([terminated], None), ([], 3), ([terminated], None)]):
        os.environ["SLURM_RESTART_COUNT"] = str(restarts)
        in_new_process(train, *callbacks, signal_in_step=step, ckpt_path=ckpt_path)
    os.environ["SLURM_RESTART_COUNT"] = "3"
    assert counting(seed=5, ckpt_path=ckpt_path) == (whole, 2)


def test_jobs_that_requeue_at_once_in_one_directory_keep_apart():
    def first_job():
        def other_job_saves_meanwhile(*_):
            Path("first is saving").touch()
            wait_for(Path("second has saved").exists)

        saver = pl.Callback()
        saver.on_save_checkpoint = other_job_saves_meanwhile
        train(saver, signal_in_step=1, enable_checkpointing=False)

    def as_job(number, function, **options):
        return Fork(function, env={"SLURM_JOB_ID": str(number)}, **options)

    wholes = [in_new_process(train, seed=seed)[0] for seed in (0, 1)]
    enter_job()
    first = as_job(1, first_job)
    wait_for(Path("first is saving").exists)
    as_job(2, train, seed=1, signal_in_step=2, enable_checkpointing=False).result()
    Path("second has saved").touch()
    first.result()
    third, *requeued = (as_job(job, counting, seed=5, enable_checkpointing=False).result() for job in (3, 1, 2))
    assert third[1] == 8 and requeued == [(wholes[0], 6), (wholes[1], 5)]
    for path in Path().glob("hpc_ckpt_*"):
        path.unlink()
    assert not list(Path().glob("*.reserved")) and as_job(4, counting).result()[1] == 8


def test_a_requeue_file_that_names_no_job_is_still_found():
    enter_job()
    in_new_process(train, signal_in_step=1)
    checkpoint = torch.load("hpc_ckpt_1.ckpt")
    del checkpoint["lightning_graceful"]
    torch.save(checkpoint, "hpc_ckpt_1.ckpt")
    for ckpt_path in (None, "last"):
        env = {"SLURM_RESTART_COUNT": "1"}
        assert Fork(counting, ckpt_path=ckpt_path, max_steps=4, enable_checkpointing=False, env=env).result()[1] == 2
