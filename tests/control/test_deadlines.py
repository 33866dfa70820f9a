"""``stop_timeout`` and ``stall_timeout``, on one rank and on two."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import yaml
from lightning_graceful import StalledError, configure, last_report
from lightning_graceful.control import deadlines
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from support import deadlocks
from support.deadlocks import ranks_that_ran_their_hooks, report
from support.jobs import Fork, output, signal_self, wait_for
from support.marks import heavy
from support.training import At, Batches, Model, Rows, Spy, loader, make_trainer

ENDS = {"stop_timeout": (143, "terminated"), "stall_timeout": (1, "stalled")}
either_setting = pytest.mark.parametrize("setting", ENDS)


def hang():
    time.sleep(600)


@pytest.mark.short
@either_setting
@pytest.mark.parametrize("place", ["step", "hook", "save"])
@pytest.mark.sampled(every=2)
def test_one_process_leaves_a_deadlock(place, setting):
    statuses, printed = deadlocks.run("alone", place, "python", setting)
    assert (*statuses, report()["reason"], ranks_that_ran_their_hooks()) == (*ENDS[setting], [0])
    forced = yaml.safe_load(Path("logs/shutdown.yaml").read_text())["forced"]
    assert forced == report()["forced"] and forced["by"] == setting and "deadlocks.py" in forced["where"]
    assert ("Thread MainThread" in printed and "Worker 0 (pid" in printed) == (setting == "stall_timeout")
    assert not list(Path("saved").glob("interrupted*")) and not list(Path("saved").glob(".*.partial"))


@pytest.mark.short
def test_a_stall_names_the_worker_and_shows_its_stack():
    statuses, printed = deadlocks.run("alone", "worker", "python", "stall_timeout")
    assert statuses == [1] and report()["forced"]["behind"].startswith("worker 0 (pid ")
    assert "in the_deadlock" in printed.partition("Worker 0 (pid")[2] and "StalledError" in printed


def test_waiting_for_a_worker_needs_no_force():
    statuses, _ = deadlocks.run("alone", "worker", "python", "stop_timeout")
    assert (statuses, report()["forced"]) == ([143], None) and report()["checkpoint"]


@either_setting
@pytest.mark.parametrize("kind", ["native", "gil"])
@pytest.mark.sampled(every=3)
def test_one_process_is_ended_in_native_code(kind, setting):
    statuses, printed = deadlocks.run("alone", "step", kind, setting)
    assert statuses == [-signal.SIGKILL if kind == "gil" else ENDS[setting][0]] and "in the_deadlock" in printed
    if kind == "native":
        stored = yaml.safe_load(Path("logs/shutdown.yaml").read_text())
        assert (stored["reason"], stored["forced"]["by"]) == (ENDS[setting][1], setting)


@either_setting
@pytest.mark.parametrize("place", ["step", "hook", "worker", "collective", "save"])
@pytest.mark.sampled(every=3)
def test_two_ranks_leave_a_deadlock_and_name_the_one_behind(place, setting):
    where, kind = ("hook", place) if place == "collective" else (place, "python")
    statuses, printed = deadlocks.run("scheduler", where, kind, setting)
    assert statuses == [ENDS[setting][0]] * 2 and ranks_that_ran_their_hooks() == [0, 1]
    for rank in range(2):
        assert report(rank)["reason"] == ENDS[setting][1]
        assert report(rank)["forced"]["behind"].startswith(f"rank {int(place != 'save')} is behind, at ")
        assert (f"[rank {rank}] No progress for 1 s" in printed) == (setting == "stall_timeout")
    assert ("; worker 0 (pid" in report(1)["forced"]["behind"]) == (place == "worker")


@either_setting
@pytest.mark.parametrize("kind", ["native", "gil"])
@pytest.mark.parametrize("launcher", ["ddp", *heavy("ddp_fork")])
@pytest.mark.sampled(every=3)
def test_a_rank_in_native_code_is_ended_and_the_other_runs_its_hooks(launcher, kind, setting):
    statuses, printed = deadlocks.run(launcher, "step", kind, setting)
    assert (*statuses, report()["reason"], ranks_that_ran_their_hooks()) == (*ENDS[setting], [0])
    assert report()["forced"]["behind"].startswith("rank 1 is behind") and "in the_deadlock" in printed


def test_a_forced_ctrl_c_is_still_a_keyboard_interrupt_with_its_whole_traceback():
    statuses, printed = deadlocks.run("alone", "step", "python", "stop_timeout", signal.SIGINT)
    assert statuses == [-signal.SIGINT] and "in the_deadlock" in printed.partition("Traceback")[2]


class SlowStart(Rows):
    def __getitem__(self, index):
        time.sleep(index == 0)
        return super().__getitem__(index)


class Slow(Model):
    def training_step(self, batch, batch_idx):
        time.sleep(1)
        return self.loss(batch)

    def val_dataloader(self):
        """Rank 0 of two waits for longer than the limit, while the other works."""
        return Batches(loader(40 if self.global_rank == self.trainer.world_size - 1 else 4))

    def validation_step(self, batch, batch_idx):
        time.sleep(0.5)

    def on_validation_epoch_end(self):
        self.trainer.strategy.barrier()


@pytest.mark.parametrize("options", [*heavy({}), {"strategy": "ddp_fork", "devices": 2}], ids=["one", "two"])
def test_a_slow_but_healthy_run_is_left_alone(options):
    configure(stall_timeout=4, stop_timeout=0.1)
    trainer = make_trainer(max_epochs=1, limit_train_batches=2, **options)
    trainer.fit(Slow(), DataLoader(SlowStart(), 4))
    assert (last_report(trainer).reason, last_report(trainer).forced) == ("finished", None)
    assert not psutil.Process().children() and signal.getsignal(signal.SIGURG) is signal.SIG_DFL


@pytest.mark.heavy
def test_time_in_which_the_job_is_suspended_does_not_count():
    def fit():
        configure(stall_timeout=3)
        make_trainer(At("on_train_batch_end", lambda: (Path("waiting").touch(), wait_for(Path("go on").exists)))).fit(
            Model(), loader()
        )

    job = Fork(fit)
    wait_for(Path("waiting").exists)
    job.signal(signal.SIGSTOP, group=True)
    time.sleep(6)
    job.signal(signal.SIGCONT, group=True)
    time.sleep(0.5)
    Path("go on").touch()
    job.result()


@pytest.mark.short
def test_by_default_a_slow_stop_says_once_where_it_is_and_is_not_forced():
    def slow_hook():
        signal_self(signal.SIGTERM)
        wait_for(lambda: "No safe point" in output())
        time.sleep(0.6)

    deadlines.SLOW_STOP_SECONDS = 0.1
    trainer = make_trainer(At("on_train_batch_end", slow_hook))
    with pytest.raises(SIGTERMException):
        trainer.fit(Model(), loader())
    (line,) = [line for line in output().splitlines() if "No safe point" in line]
    assert os.path.dirname(os.path.dirname(__file__)) in line and last_report(trainer).checkpoint


def test_stop_timeout_gives_the_save_more_time_but_not_for_ever():
    def stop_with(save):
        trainer = make_trainer(At("on_train_batch_end", signal_self), At("on_save_checkpoint", save))
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(Model(), loader())
        return last_report(trainer)

    configure(stop_timeout=1)
    assert stop_with(lambda: time.sleep(2)).checkpoint
    deadlines.SAVING_SECONDS = 1
    hung = stop_with(hang)
    assert hung.checkpoint is None and [step.outcome for step in hung.steps].count("abandoned") == 1


@either_setting
def test_a_hook_that_hangs_in_the_shutdown_after_a_deadlock_is_skipped(setting):
    def stick():
        if setting == "stop_timeout":
            signal_self(signal.SIGTERM)
        hang()

    configure(**{setting: 2})
    later = Spy()
    trainer = make_trainer(
        At("setup" if setting == "stall_timeout" else "on_train_start", stick), At("on_exception", hang), later
    )
    with pytest.raises(StalledError if setting == "stall_timeout" else SIGTERMException):
        trainer.fit(Model(), loader())
    assert [step.name for step in last_report(trainer).steps if step.outcome != "done"] == ["At.on_exception"]
    assert later.calls["on_exception"] == 1


def test_a_loop_that_swallows_the_error_does_not_keep_the_job_alive():
    def retry_for_ever():
        while True:
            with pytest.raises(StalledError):
                hang()

    job = Fork(lambda: (configure(stall_timeout=1), make_trainer(At("setup", retry_for_ever)).fit(Model(), loader())))
    assert job.wait() == 1 and "in retry_for_ever" in job.output
