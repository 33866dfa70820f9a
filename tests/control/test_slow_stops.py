"""Stops that would take long, or that the signal itself disturbs."""

import os
import signal
import subprocess
import traceback
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure, last_report
from lightning_graceful.control import safe_points
from lightning_graceful.control.run import current_run
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from support.jobs import output, own_group, signal_group, signal_self, wait_for
from support.training import At, Model, Rows, Spy, loader, make_trainer, raiser, weights

pytestmark = pytest.mark.short
TWO_RANKS = {"strategy": "ddp_fork", "devices": 2}
on_one_rank_and_two = pytest.mark.parametrize("options", [{}, TWO_RANKS], ids=["one", "two"])


class Timed(Spy):
    """Each batch takes ``seconds`` on the clock of the safe points. The last rank is signalled in its third."""

    def __init__(self, seconds):
        super().__init__()
        safe_points.perf_counter = lambda: seconds * self.calls["on_train_batch_end"]

    def called(self, hook, trainer):
        super().called(hook, trainer)
        if hook == "on_train_batch_end" and self.calls[hook] == 3:
            if trainer.global_rank == trainer.world_size - 1:
                signal_self(signal.SIGTERM)
            wait_for(lambda: current_run().request.signal)
        if hook == "on_exception":
            Path(f"batches-{trainer.global_rank}").write_text(str(self.calls["on_train_batch_end"]))


@on_one_rank_and_two
@pytest.mark.parametrize(("seconds", "batches"), [(0.1, 8), (0.3, 3)])
def test_only_a_short_accumulation_is_finished(seconds, batches, options):
    trainer = make_trainer(Timed(seconds), accumulate_grad_batches=8, **options)
    with pytest.raises(SIGTERMException):
        trainer.fit(Model(), loader(128))
    assert {path.read_text() for path in Path().glob("batches-*")} == {str(batches)}
    assert last_report(trainer).checkpoint


class Decoded(Rows):
    """From row 16 on, a program decodes each row. Once every reader has started one, the group is signalled."""

    def __init__(self, readers):
        super().__init__(64)
        self.readers = readers

    def __getitem__(self, index):
        if index >= 16:
            wait_for(lambda: len(list(Path().glob("trained-*"))) == self.readers)
            signal_all = f"[ $(ls reading-* | wc -l) = {self.readers} ] && kill -TERM -- -{own_group()}"
            subprocess.run(["bash", "-c", f"touch reading-$$; {signal_all}; exec sleep 60"], check=True)
        return super().__getitem__(index)


class NotesLastBatch(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 3:
            Path(f"trained-{self.global_rank}").touch()


@pytest.mark.fault("CalledProcessError")
@on_one_rank_and_two
def test_a_program_that_the_signal_kills_is_the_cause_of_a_saved_stop(options):
    trainer = make_trainer(use_distributed_sampler=False, **options)
    with pytest.raises(SIGTERMException) as caught:
        trainer.fit(NotesLastBatch(), DataLoader(Decoded(trainer.world_size), 4))
    report = last_report(trainer)
    assert report.step == 4 and Path(report.checkpoint).exists()
    assert "CalledProcessError" in "".join(traceback.format_exception(caught.value))


class Unreadable(Rows):
    def __init__(self, action):
        super().__init__(64)
        self.action = action

    def __getitem__(self, index):
        if index == 17 and self.action and os.environ.get("LOCAL_RANK", "0") == "0":
            self.action()
            raise OSError("unreadable")
        return super().__getitem__(index)


def test_without_a_stop_an_error_in_fetching_stays_an_error():
    trainer = make_trainer()
    with pytest.raises(OSError, match="unreadable"):
        trainer.fit(Model(), DataLoader(Unreadable(bool), 4))
    report = last_report(trainer)
    assert report.reason == "failed" and Path(report.checkpoint).name == "interrupted-epoch=0-step=4.ckpt"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.forks
def test_the_batch_that_was_lost_is_fetched_again(workers):
    def stop():
        wait_for(Path("trained-0").exists)
        signal_group(signal.SIGTERM)

    def fit(rows, ckpt_path=None):
        pl.seed_everything(0)
        model, rows.noisy = NotesLastBatch(), True
        make_trainer(ModelCheckpoint("saved")).fit(model, DataLoader(rows, 4, num_workers=workers), ckpt_path=ckpt_path)
        return weights(model)

    with pytest.raises(SIGTERMException):
        fit(Unreadable(stop))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        resumed = fit(Unreadable(None), "last")
    assert not [warning for warning in warned if "not exact" in str(warning.message)]
    assert resumed == fit(Unreadable(None))


def test_ranks_of_which_only_one_has_lost_its_batch_stop_unsaved():
    def stop():
        wait_for(lambda: Path("in the step").exists())
        signal_self(signal.SIGTERM)

    trainer = make_trainer(
        At("on_before_backward", Path("in the step").touch, nth=5), use_distributed_sampler=False, **TWO_RANKS
    )
    with pytest.raises(SIGTERMException):
        trainer.fit(Model(), DataLoader(Unreadable(stop), 4))
    assert last_report(trainer).checkpoint is None and "Rank 0 failed" not in output()


def test_the_finished_predictions_outlast_a_stop():
    model, trainer = Model(), make_trainer(At("on_predict_batch_start", signal_self, nth=3))
    with pytest.raises(KeyboardInterrupt):
        trainer.predict(model, loader(64))
    finished = trainer.predict_loop.predictions
    assert len(finished) == 3 and all(map(torch.equal, finished, make_trainer().predict(model, loader(64))))


@on_one_rank_and_two
def test_only_a_stop_at_a_safe_point_has_a_short_traceback(options):
    def frames(action, error):
        with pytest.raises(error) as caught:
            make_trainer(At("on_train_batch_end", action), **options).fit(Model(), loader())
        return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]

    assert set(frames(signal_self, KeyboardInterrupt)) - {"shortened"} == {"frames"}  # Python 3.10 keeps that one
    assert "fit" in frames(raiser(KeyboardInterrupt()), KeyboardInterrupt)
    assert "fit" in frames(raiser(ValueError()), ValueError)


@pytest.mark.parametrize("saves", [True, False])
def test_the_message_says_whether_there_will_be_a_checkpoint(saves):
    with pytest.raises(KeyboardInterrupt):
        make_trainer(At("on_train_batch_end", signal_self), enable_checkpointing=saves).fit(Model(), loader())
    assert ("at once, unsaved" in output(), "without a checkpoint" in output()) == (saves, not saves)


@pytest.mark.fault("died with status.*(-24|SIGXCPU)")
def test_a_stop_signal_acts_as_sigterm_does():
    handled = []
    configure(stop_signals="USR2,XCPU")
    signal.signal(signal.SIGUSR2, lambda signum, frame: handled.append(signum))
    for signum in (signal.SIGXCPU, signal.SIGUSR2):
        trainer = make_trainer(At("on_before_backward", lambda signum=signum: signal_group(signum)))
        with pytest.raises(SIGTERMException, match="143"):
            trainer.fit(Model(), loader(num_workers=2))
        report = last_report(trainer)
        assert (report.signal, report.step, trainer.received_sigterm) == (signum.name, 1, True) and report.checkpoint
        assert [worker.fate for worker in report.workers] == ["left"] * 2
    assert handled == [signal.SIGUSR2] and signal.getsignal(signal.SIGXCPU) is signal.SIG_DFL
