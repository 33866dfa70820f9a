import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from torch.multiprocessing import ProcessRaisedException

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

RECEIVERS = ["first", "second", "module"]
LIMITS = {"max_epochs": 2, "limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}


def _recorded_trainer(tmp_path, asking=RECEIVERS, others=()):
    """Returns a trainer and a model whose hooks are the children of one mock, which keeps their order."""
    hooks, model, first, second = Mock(), BoringModel(), LambdaCallback(), LambdaCallback()
    logger = CSVLogger(tmp_path)
    trainer = Trainer(callbacks=[first, second, *others], logger=logger, enable_progress_bar=False, **LIMITS)
    for name, receiver in zip(RECEIVERS, (first, second, model)):
        if name in asking:
            receiver.always_call_on_train_end = True
        for hook in ("on_fit_start", "on_train_start", "on_validation_start", "on_train_epoch_end", "on_train_end"):
            setattr(receiver, hook, getattr(getattr(hooks, name), hook))
    second.on_exception, trainer.logger.finalize = hooks.second.on_exception, hooks.logger.finalize
    return trainer, model, hooks


def _ended(hooks):
    return [name.split(".")[0] for name, *_ in hooks.mock_calls if name.endswith("on_train_end")]


@pytest.mark.parametrize("exception", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("on_fit_start", []),
        ("on_train_start", ["first", "second"]),
        ("on_validation_start", RECEIVERS),
        ("on_train_epoch_end", RECEIVERS),
        ("on_train_end", RECEIVERS),
    ],
)
def test_on_train_end_once_for_each_start(hook, expected, exception, tmp_path):
    trainer, model, hooks = _recorded_trainer(tmp_path)
    getattr(hooks.second, hook).side_effect = exception
    with pytest.raises((ValueError, SystemExit)):
        trainer.fit(model)
    assert _ended(hooks) == expected, "on_train_end was skipped"


@pytest.mark.parametrize("asking", [[], ["second"], ["module"]])
def test_only_those_who_ask_get_on_train_end(asking, tmp_path):
    # this one would save from its `on_train_end`
    checkpoint = ModelCheckpoint(save_last=True, every_n_epochs=10)
    trainer, model, hooks = _recorded_trainer(tmp_path, asking, [checkpoint])
    hooks.module.on_validation_start.side_effect = ValueError("original")
    with pytest.raises(ValueError, match="original"):
        trainer.fit(model)
    assert _ended(hooks) == asking, "on_train_end was skipped"
    assert not list(tmp_path.rglob("*.ckpt"))


def test_failing_on_train_end_hides_nothing(tmp_path):
    """Test the order of the shutdown, the state that the hook sees, and that the original exception comes out."""
    trainer, model, hooks = _recorded_trainer(tmp_path)
    states = []
    hooks.module.on_validation_start.side_effect = ValueError("original")
    hooks.first.on_train_end.side_effect = OSError("secondary")
    hooks.module.on_train_end.side_effect = lambda: states.append((trainer.interrupted, trainer.training))
    with pytest.raises(ValueError, match="original"):
        trainer.fit(model)

    assert states == [(True, True)], "on_train_end was skipped"
    ends = [f"{name}.on_train_end" for name in RECEIVERS]
    assert [name for name, *_ in hooks.mock_calls[-5:]] == ["second.on_exception", *ends, "logger.finalize"]


class FailsOnRanks(Callback):
    always_call_on_train_end = True

    def __init__(self, failing):
        self.failing = failing

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank in self.failing:
            raise ValueError("original")

    def on_train_end(self, trainer, pl_module):
        with Path(trainer.default_root_dir, f"ended-{trainer.global_rank}").open("a") as file:
            file.write(f"interrupted={trainer.interrupted}")
        if len(self.failing) == trainer.world_size:
            # safe because all ranks get here. It keeps the launcher from ending one before it has written
            trainer.strategy.barrier()


class NeedsAllRanks(BoringModel):
    def on_train_end(self):
        Path(self.trainer.default_root_dir, "exported").touch()
        self.trainer.strategy.barrier()


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo")
@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one fails", "both fail"])
def test_on_train_end_on_two_spawned_ranks(failing, tmp_path):
    """Test that a failed rank cleans up as a single process does, and that a hook with a collective stays out of it."""
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, callbacks=FailsOnRanks(failing), **ranks, **LIMITS)
    # the launcher reports the rank that it sees first, and the other one fails with a closed connection
    with pytest.raises(ProcessRaisedException):
        trainer.fit(NeedsAllRanks())

    for rank in failing:
        assert (tmp_path / f"ended-{rank}").exists(), "on_train_end was skipped"
        assert (tmp_path / f"ended-{rank}").read_text() == "interrupted=True"
    assert not (tmp_path / "exported").exists()
