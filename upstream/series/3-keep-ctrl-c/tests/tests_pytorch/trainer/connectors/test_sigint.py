import multiprocessing
import os
import pickle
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


class PressedInDel:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


class DyingDataset(RandomDataset):
    def __init__(self, die):
        super().__init__(32, 8)
        self.die = die

    def __getitem__(self, index):
        self.die()


def _trainer(tmp_path, **hooks):
    callback = LambdaCallback(**{"on_exception": Mock()} | hooks)
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=1, limit_val_batches=1, barebones=True, callbacks=callback)
    return trainer, callback.on_exception


def _loader(dataset=None, **kwargs):
    return DataLoader(dataset or RandomDataset(32, 8), **{"num_workers": 2, "multiprocessing_context": "fork"} | kwargs)


@pytest.mark.parametrize(("fn", "stage"), [("fit", "train"), ("test", "test"), ("predict", "predict")])
@pytest.mark.parametrize("last_batch", [2, 7])
def test_interrupt_in_del_is_raised_before_the_next_batch(fn, stage, last_batch, tmp_path):
    batches, hook = [], sys.unraisablehook

    def on_batch_start(trainer, pl_module, batch, batch_idx):
        batches.append(batch_idx)
        if batch_idx == last_batch:
            PressedInDel()

    trainer, on_exception = _trainer(tmp_path, **{f"on_{stage}_batch_start": on_batch_start})
    with pytest.raises(SystemExit):
        getattr(trainer, fn)(BoringModel(), DataLoader(RandomDataset(32, 8)))
    assert batches[-1] == last_batch
    assert isinstance(on_exception.call_args.args[-1], KeyboardInterrupt)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert sys.unraisablehook is hook


def test_interrupt_waits_until_the_workers_have_started(tmp_path):
    started = []

    class Context(multiprocessing.context.ForkContext):
        def Process(self, **kwargs):
            if len(started) == 1:
                signal.raise_signal(signal.SIGINT)
            started.append(multiprocessing.context.ForkProcess(**kwargs))
            return started[-1]

    trainer, _ = _trainer(tmp_path)
    with pytest.raises(SystemExit):
        trainer.fit(BoringModel(), _loader(num_workers=3, multiprocessing_context=Context()))
    assert len(started) == 3
    assert trainer.global_step == 0


def _die_of_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("die", "expected"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (_die_of_sigint, KeyboardInterrupt),
        (lambda: os._exit(3), RuntimeError),
    ],
    ids=["caught", "fatal", "crash"],
)
def test_worker_death(die, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data.__defaults__", (0.1,))
    trainer, on_exception = _trainer(tmp_path)
    with pytest.raises((SystemExit, RuntimeError)):
        trainer.fit(BoringModel(), _loader(DyingDataset(die), num_workers=1))
    assert type(on_exception.call_args.args[-1]) is expected


def test_worker_death_does_not_break_into_the_shutdown(tmp_path):
    finished = []

    def on_exception(trainer, *_):
        worker = trainer.fit_loop._combined_loader._iterator.iterators[0]._workers[0]
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)
        finished.append(True)

    def press(*_):
        signal.raise_signal(signal.SIGINT)

    trainer, _ = _trainer(tmp_path, on_train_batch_end=press, on_exception=on_exception)
    with pytest.raises(SystemExit):
        trainer.fit(BoringModel(), _loader(RandomDataset(32, 1), num_workers=1))
    assert finished


def test_caught_interrupt_stays_caught(tmp_path):
    def catch(*_):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    trainer, _ = _trainer(tmp_path, on_train_batch_end=catch)
    trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 3)))
    assert trainer.global_step == 3


def test_own_sigint_handler_stays_in_charge(tmp_path):
    handler = Mock()
    signal.signal(signal.SIGINT, handler)
    trainer, _ = _trainer(tmp_path, on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGINT))
    trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 3)))
    assert handler.call_count == 3


def test_trainer_can_be_pickled_during_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)
    trainer = Trainer(default_root_dir=tmp_path, barebones=True)
    trainer._signal_connector.register_signal_handlers()
    copy = pickle.loads(pickle.dumps(trainer))
    trainer._signal_connector.teardown()
    assert copy._signal_connector._original_unraisablehook is None
