"""Tests for how a single-process run ends after an error or Ctrl+C."""

import multiprocessing
import os
import signal
import sys
import traceback
from unittest.mock import Mock

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from torch.utils.data import DataLoader


def _trainer(tmp_path, *callbacks):
    return Trainer(default_root_dir=tmp_path, max_epochs=2, logger=False, callbacks=list(callbacks), devices=1)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end", "on_validation_end", "on_train_end"])
def test_on_train_end_runs_once_after_an_error(hook, tmp_path):
    """Test that whoever got `on_train_start` gets `on_train_end`, and that the error is not replaced."""
    error, on_train_end = ValueError(), Mock()
    failing = Mock(side_effect=lambda trainer, *_: None if trainer.sanity_checking else _raise(error))
    trainer = _trainer(tmp_path, LambdaCallback(on_train_end=on_train_end), LambdaCallback(**{hook: failing}))
    with pytest.raises(ValueError) as caught:
        trainer.fit(BoringModel())
    assert caught.value is error
    on_train_end.assert_called_once()


def _raise(error):
    raise error


def test_teardown_errors_are_chained(tmp_path):
    """Test that a failing `on_exception` neither hides the original error nor skips later callbacks."""
    later = Mock()
    broken = LambdaCallback(on_train_batch_end=Mock(side_effect=ValueError), on_exception=Mock(side_effect=OSError))
    with pytest.raises(ValueError) as caught:
        _trainer(tmp_path, broken, LambdaCallback(on_exception=later)).fit(BoringModel())
    assert "OSError" in "".join(traceback.format_exception(caught.value))
    later.assert_called_once()


def test_no_last_checkpoint_after_an_error(tmp_path):
    """Test that `ModelCheckpoint.on_train_end` still saves only after success."""
    failing = LambdaCallback(on_train_batch_end=Mock(side_effect=ValueError))
    with pytest.raises(ValueError):
        _trainer(tmp_path, failing, ModelCheckpoint(tmp_path, save_last=True)).fit(BoringModel())
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT to single processes")
def test_sigint_with_workers(tmp_path):
    """Test that SIGINT to the workers and the main process finishes the step and exits with status 1."""

    def interrupt(*_):
        for worker in set(multiprocessing.active_children()) - others:
            os.kill(worker.pid, signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    others, on_train_end = set(multiprocessing.active_children()), Mock()
    trainer = _trainer(tmp_path, LambdaCallback(on_before_backward=interrupt, on_train_end=on_train_end))
    with pytest.raises(SystemExit) as caught:
        trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 64), num_workers=2))
    assert (caught.value.code, trainer.global_step) == (1, 1)
    on_train_end.assert_called_once()
    assert set(multiprocessing.active_children()) == others
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
