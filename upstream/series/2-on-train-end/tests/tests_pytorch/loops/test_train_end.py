from unittest.mock import Mock, PropertyMock, patch

import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

RECEIVERS = ["first", "second", "module", "strategy"]


def _trainer(tmp_path, callbacks, **kwargs):
    limits = {"max_epochs": 2, "limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    return Trainer(default_root_dir=tmp_path, callbacks=callbacks, logger=CSVLogger(tmp_path), **limits | kwargs)


def _recorded_trainer(tmp_path):
    """Returns a trainer and a model whose hooks are the children of one mock, which keeps their order."""
    hooks, model = Mock(), BoringModel()
    trainer = _trainer(tmp_path, [first := LambdaCallback(), second := LambdaCallback()], enable_checkpointing=False)
    for name, receiver in zip(RECEIVERS, (first, second, model, trainer.strategy)):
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
    assert _ended(hooks) == expected


def test_failing_on_train_end_hides_nothing(tmp_path):
    """Test the order of the shutdown, the state that the hook sees, and that the original exception comes out."""
    trainer, model, hooks = _recorded_trainer(tmp_path)
    states, error = [], OSError("secondary")
    hooks.module.on_validation_start.side_effect = ValueError("original")
    hooks.first.on_train_end.side_effect = error
    hooks.module.on_train_end.side_effect = lambda: states.append((trainer.interrupted, trainer.training))
    with pytest.raises(ValueError, match="original") as exc_info:
        trainer.fit(model)

    assert exc_info.value.__context__ is error
    assert states == [(True, True)]
    ends = [f"{name}.on_train_end" for name in RECEIVERS]
    assert [name for name, *_ in hooks.mock_calls[-6:]] == ["second.on_exception", *ends, "logger.finalize"]


def test_no_on_train_end_when_other_ranks_may_be_training(tmp_path):
    trainer, model, hooks = _recorded_trainer(tmp_path)
    hooks.module.on_train_epoch_end.side_effect = ValueError("original")
    with patch.object(Trainer, "world_size", PropertyMock(return_value=2)), pytest.raises(ValueError, match="original"):
        trainer.fit(model)
    assert _ended(hooks) == []


@pytest.mark.parametrize(
    "make_callback",
    [
        lambda: ModelCheckpoint(save_last=True, every_n_epochs=10),
        lambda: ModelPruning("l1_unstructured"),
        lambda: StochasticWeightAveraging(swa_lrs=0.1, swa_epoch_start=1),
        WeightAveraging,
    ],
    ids=["checkpoint", "pruning", "swa", "averaging"],
)
def test_builtin_callbacks_leave_an_interrupted_run_alone(make_callback, tmp_path):
    model, weights = BoringModel(), {}

    def fail(trainer, *_):
        if trainer.global_step == 4:
            weights.update({name: tensor.clone() for name, tensor in model.state_dict().items()})
            raise ValueError("original")

    callbacks = [make_callback(), LambdaCallback(on_train_batch_end=fail)]
    checkpointing = isinstance(callbacks[0], ModelCheckpoint)
    with pytest.raises(ValueError, match="original"):
        _trainer(tmp_path, callbacks, max_epochs=-1, enable_checkpointing=checkpointing).fit(model)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert not list(tmp_path.rglob("*.ckpt"))
