import multiprocessing
import os
import signal
import sys
from unittest.mock import Mock

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and `fork`")


@pytest.fixture(autouse=True)
def _default_handlers(monkeypatch):
    # a shell starts background jobs with SIGINT ignored, and PyTorch installs its SIGCHLD handler only once
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    yield
    signal.signal(signal.SIGINT, previous)


class Context(multiprocessing.context.ForkContext):
    """Keeps the workers that it launches, and presses Ctrl+C before the second one."""

    def __init__(self, presses=0, process=multiprocessing.context.ForkProcess):
        self.presses, self.process, self.workers = presses, process, []

    def Process(self, **kwargs):
        for _ in range(self.presses if len(self.workers) == 1 else 0):
            signal.raise_signal(signal.SIGINT)
        self.workers.append(self.process(**kwargs))
        return self.workers[-1]


def _run(tmp_path, context, num_workers, fn="fit", dataset=None, **hooks):
    callback = LambdaCallback(**hooks)
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, max_epochs=1, limit_val_batches=0, callbacks=callback)
    loader = DataLoader(dataset or RandomDataset(32, 4), num_workers=num_workers, multiprocessing_context=context)
    getattr(trainer, fn)(BoringModel(), loader)


def _interrupt_and_wait(worker):
    os.kill(worker.pid, signal.SIGINT)
    # not `join`, which would take away the exit status that PyTorch's handler looks at
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)  # the kernel's own may have gone to another thread


@pytest.mark.parametrize("fn", ["fit", "test", "predict"])
def test_first_ctrl_c_waits_for_the_workers(fn, tmp_path):
    context, on_batch = Context(presses=1), Mock()
    hooks = {f"on_{stage}_batch_start": on_batch for stage in ("train", "test", "predict")}
    with pytest.raises(SystemExit):
        _run(tmp_path, context, 3, fn, **hooks)
    assert len(context.workers) == 3, "the iterator was left half-built"
    assert not any(worker.is_alive() for worker in context.workers)
    on_batch.assert_not_called()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_second_ctrl_c_does_not_wait(tmp_path):
    context = Context(presses=2)
    with pytest.raises(SystemExit):
        _run(tmp_path, context, 3)
    (worker,) = context.workers
    worker.kill()
    worker.join()


def test_own_sigint_handler_stays_in_charge(tmp_path):
    context, launched = Context(presses=1), []
    signal.signal(signal.SIGINT, lambda *_: launched.append(len(context.workers)))
    _run(tmp_path, context, 2)
    assert launched == [1]


def test_forked_worker_is_interrupted_at_once(tmp_path):
    context, is_loading = Context(), multiprocessing.Event()

    class SlowDataset(RandomDataset):
        def __getitem__(self, index):
            is_loading.set()
            multiprocessing.Event().wait(60)

    def interrupt(*_):
        assert is_loading.wait(60)
        os.kill(context.workers[0].pid, signal.SIGINT)
        context.workers[0].join(30)
        raise ValueError(f"exit code {context.workers[0].exitcode}")

    with pytest.raises(ValueError, match="exit code 0"):
        _run(tmp_path, context, 1, dataset=SlowDataset(32, 4), on_train_start=interrupt)


@pytest.mark.parametrize("is_pressed", [True, False])
def test_death_of_a_starting_worker_is_an_error_only_without_ctrl_c(is_pressed, tmp_path):
    is_starting, saved = multiprocessing.Event(), []

    class SlowWorker(multiprocessing.context.ForkProcess):
        def run(self):
            is_starting.set()
            multiprocessing.Event().wait(60)

    def on_train_start(*_):
        assert is_starting.wait(60)
        if is_pressed:
            signal.raise_signal(signal.SIGINT)
        _interrupt_and_wait(context.workers[0])

    def on_exception(trainer, pl_module, exception):
        if is_pressed:
            _interrupt_and_wait(context.workers[0])
        saved.append(type(exception))

    context, sigchld_handler = Context(process=SlowWorker), signal.getsignal(signal.SIGCHLD)
    with pytest.raises((SystemExit, RuntimeError)):
        _run(tmp_path, context, 1, on_train_start=on_train_start, on_exception=on_exception)
    context.workers[0].join()
    assert saved == [KeyboardInterrupt if is_pressed else RuntimeError], "on_exception was cut short"
    assert signal.getsignal(signal.SIGCHLD) is sigchld_handler
