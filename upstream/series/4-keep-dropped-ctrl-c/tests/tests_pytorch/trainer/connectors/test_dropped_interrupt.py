import multiprocessing
import os
import signal
import sys
import threading
from unittest.mock import Mock

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and `fork`")


@pytest.fixture(autouse=True)
def _default_sigint_handler():
    # a shell starts background jobs with SIGINT ignored
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class PressedInDel:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def _run(tmp_path, loader=None, fn="fit", max_epochs=1, **hooks):
    """Returns the exception that ended the run, as ``on_exception`` saw it."""
    seen = []
    callback = LambdaCallback(on_exception=lambda *args: seen.append(args[-1]), **hooks)
    limits = {"max_epochs": max_epochs, "limit_val_batches": 0}
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, callbacks=callback, **limits)
    try:
        getattr(trainer, fn)(BoringModel(), loader or DataLoader(RandomDataset(32, 4)))
    except (SystemExit, RuntimeError):
        return seen.pop()
    return None


@pytest.mark.parametrize(("fn", "stage"), [("fit", "train"), ("test", "test"), ("predict", "predict")])
@pytest.mark.parametrize("last_batch", [1, 3])
def test_dropped_interrupt_is_raised_before_the_next_batch(fn, stage, last_batch, tmp_path):
    batches, hook = [], sys.unraisablehook

    def on_batch_start(trainer, pl_module, batch, batch_idx):
        batches.append(batch_idx)
        if batch_idx == last_batch:
            PressedInDel()

    exception = _run(tmp_path, fn=fn, **{f"on_{stage}_batch_start": on_batch_start})
    assert isinstance(exception, KeyboardInterrupt), "Ctrl+C was lost"
    assert batches[-1] == last_batch
    assert sys.unraisablehook is hook


def test_dropped_interrupt_goes_before_a_later_error(tmp_path):
    error = RuntimeError()

    def fail(*_):
        PressedInDel()
        raise error

    exception = _run(tmp_path, on_train_batch_start=fail)
    assert isinstance(exception, KeyboardInterrupt), "Ctrl+C was lost"
    assert exception.__context__ is error


@needs_fork
@pytest.mark.parametrize("max_epochs", [1, 2], ids=["in the teardown", "between epochs"])
def test_ctrl_c_while_the_old_worker_is_stopped(max_epochs, tmp_path):
    """Test the case of #17899, where the terminal's SIGINT also ends the worker of the next epoch."""
    workers, is_running = [], multiprocessing.Semaphore(0)

    class Worker(multiprocessing.context.ForkProcess):
        def join(self, timeout=None):
            super().join(timeout)
            if self is workers[0]:
                assert all(is_running.acquire(timeout=60) for _ in workers)
                for worker in workers[1:]:
                    os.kill(worker.pid, signal.SIGINT)
                signal.raise_signal(signal.SIGINT)

    class Context(multiprocessing.context.ForkContext):
        def Process(self, **kwargs):
            workers.append(Worker(**kwargs))
            return workers[-1]

    def start_worker(_):
        is_running.release()
        if len(workers) > 1:  # a batch from a worker that has since died fails with another error
            threading.Event().wait(60)

    options = {"multiprocessing_context": Context(), "worker_init_fn": start_worker}
    exception = _run(tmp_path, DataLoader(RandomDataset(32, 8), num_workers=1, **options), max_epochs=max_epochs)
    assert isinstance(exception, KeyboardInterrupt), "Ctrl+C was lost"
    assert len(workers) == max_epochs


@needs_fork
def test_exit_in_a_dataset_is_no_interrupt(tmp_path, monkeypatch):
    # PyTorch looks for dead workers only when this timeout is over
    monkeypatch.setattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data.__defaults__", (0.1,))

    class ExitingDataset(RandomDataset):
        def __getitem__(self, index):
            sys.exit(0)

    loader = DataLoader(ExitingDataset(32, 4), num_workers=1, multiprocessing_context="fork")
    assert isinstance(_run(tmp_path, loader), RuntimeError)


def test_caught_interrupt_stays_caught(tmp_path):
    def catch(*_):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    assert _run(tmp_path, on_train_batch_end=catch) is None


def test_other_dropped_errors_reach_the_previous_hook(tmp_path, monkeypatch):
    class FailsInDel:
        def __del__(self):
            raise OSError

    monkeypatch.setattr(sys, "unraisablehook", hook := Mock())
    assert _run(tmp_path, on_train_start=lambda *_: FailsInDel()) is None
    assert hook.call_args.args[0].exc_type is OSError
