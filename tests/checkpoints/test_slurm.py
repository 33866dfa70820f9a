import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

from support.jobs import Fork, free_port, in_new_process, output, signal_group, signal_self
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


def train(*callbacks, seed=0, signal_in_step=None, **options):
    def signal_inside(optimizer, *args):
        if trainer.global_step == signal_in_step:
            signal_group(signal.SIGUSR1)

    pl.seed_everything(seed)
    model, trainer = Model(), make_trainer(*callbacks, **options)
    optimizer = model.configure_optimizers()
    optimizer.register_step_post_hook(signal_inside)
    model.configure_optimizers = lambda: optimizer
    try:
        trainer.fit(model, loader(noisy=True, shuffle=True, num_workers=1))
    except SIGTERMException as stop:
        assert stop.code == 143 and model.calls["on_train_end"] == 1
    return weights(model), last_report(trainer)


@pytest.mark.fault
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
