import os
import signal
from pathlib import Path

import pytest
import torch
from lightning_graceful import configure, last_report
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from support.jobs import Fork, in_new_process, output, signal_self
from support.training import At, Model, loader, make_trainer, raiser, weights

pytestmark = pytest.mark.short


def stop_after(batches, *callbacks, resume=None, model=None, **options):
    trainer = make_trainer(At("on_train_batch_end", signal_self, batches), *callbacks, **{"max_epochs": 9, **options})
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model or Model(), loader(), ckpt_path=resume)
    return trainer


def stop_files():
    return sorted(path.name for path in Path().rglob("interrupted*.ckpt"))


def what_last_means(*callbacks):
    trainer = make_trainer(At("on_fit_start", raiser(LookupError())), *callbacks)
    with pytest.raises(LookupError):
        trainer.fit(Model(), loader(), ckpt_path="last")
    return trainer.ckpt_path and Path(trainer.ckpt_path).name


@pytest.mark.fault
def test_it_is_saved_before_any_hook_and_announced():
    model, live = Model(), []

    def spoil():
        live.append(weights(model))
        model.net[0].weight.data.zero_()

    path = last_report(stop_after(6, At("on_exception", spoil), ModelCheckpoint("here"), model=model)).checkpoint
    assert path == str(Path("here/interrupted-epoch=1-step=6.ckpt").resolve())
    assert f"ckpt_path={path!r}" in output()
    saved = torch.load(path, weights_only=True)
    assert {name: value.tolist() for name, value in saved["state_dict"].items()} == live[0]
    assert saved["lightning_graceful"]["format"] == 3


def test_stock_lightning_resumes_from_it():
    def resume():
        trainer = make_trainer(max_epochs=3)
        trainer.fit(Model(), loader(), ckpt_path=path)
        return trainer.global_step, last_report(trainer)

    path = in_new_process(lambda: last_report(stop_after(6)).checkpoint)
    assert in_new_process(resume, env={"PL_GRACEFUL": "0"}) == (12, None)


@pytest.mark.parametrize(
    "case", ["error in the first step", "before the first step", "sanity check", "disabled", "setting"]
)
def test_when_none_is_saved(case):
    hook = {"before the first step": "on_train_epoch_start", "sanity check": "on_validation_batch_start"}
    hook["error in the first step"] = "on_before_backward"
    fault = At(hook.get(case, "on_train_batch_end"), raiser(ValueError()) if "error" in case else signal_self)
    configure(checkpoint=case != "setting")
    trainer = make_trainer(fault, enable_checkpointing=case != "disabled", num_sanity_val_steps=2)
    with pytest.raises((KeyboardInterrupt, ValueError)):
        trainer.fit(Model(), loader(), loader())
    assert not stop_files() and last_report(trainer).checkpoint is None


def test_only_a_runs_own_earlier_file_is_removed_and_never_a_named_one():
    first, second = (last_report(stop_after(2)).checkpoint for _ in range(2))
    both = ["interrupted-epoch=0-step=2-v1.ckpt", "interrupted-epoch=0-step=2.ckpt"]
    assert stop_files() == both
    stop_after(1, resume=os.path.relpath(second))
    assert stop_files() == [*both, "interrupted-epoch=0-step=3.ckpt"]
    stop_after(2, resume="last")
    assert stop_files() == [*both, "interrupted-epoch=1-step=5.ckpt"]
    stop_after(5, ModelCheckpoint("elsewhere"), resume=first)
    assert Path(first).exists()


class Failing(TorchCheckpointIO):
    save_checkpoint = raiser(OSError("no space"))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_old_file_stays_if_the_new_one_fails(is_async):
    first = last_report(stop_after(1)).checkpoint
    plugin = Failing()
    if is_async:
        plugin = AsyncCheckpointIO()
        TorchCheckpointIO.save_checkpoint = Failing.save_checkpoint
    report = last_report(stop_after(1, resume=first, plugins=[plugin]))
    assert stop_files() == [Path(first).name] and report.checkpoint is None
    assert [step.name for step in report.steps if step.error] == ["save stop checkpoint"]


def test_a_users_checkpoint_io_stays_in_charge():
    class InMemory(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            kept[path] = checkpoint

    kept = {}
    path = last_report(stop_after(2, plugins=[InMemory()])).checkpoint
    assert list(kept) == [path] and "lightning_graceful" in kept[path] and not stop_files()


@pytest.mark.fault
def test_last_finds_it_when_it_is_the_newest():
    stop_after(6, ModelCheckpoint(save_last=True), OnExceptionCheckpoint("checkpoints"))
    assert what_last_means(ModelCheckpoint(save_last=True)) == "interrupted-epoch=1-step=6.ckpt"
    trainer = make_trainer(OnExceptionCheckpoint("checkpoints"))
    trainer.fit(Model(), loader())
    assert Path(trainer.ckpt_path).name == "interrupted-epoch=1-step=6.ckpt" and trainer.global_step == 8


@pytest.mark.parametrize(
    ("options", "expected"), [({"save_last": True}, "last.ckpt"), ({}, None), ({"save_top_k": 0}, None)]
)
@pytest.mark.parametrize("end", ["finished", "killed"])
def test_a_run_that_went_on_is_not_taken_back(end, options, expected):
    def go_on():
        kill = At("on_train_batch_end", lambda: signal_self(signal.SIGKILL), nth=8 if end == "killed" else 0)
        make_trainer(kill, ModelCheckpoint(**options), max_epochs=3).fit(Model(), loader(), ckpt_path="last")

    stop_after(2, ModelCheckpoint(**options), max_epochs=3)
    Fork(go_on).wait()
    if (end, options) == ("killed", {}):
        expected = "epoch=1-step=8.ckpt"
    if (end, options) == ("killed", {"save_top_k": 0}):
        expected = "interrupted-epoch=0-step=2.ckpt"  # nothing of the later work was saved
    assert what_last_means(ModelCheckpoint(**options)) == expected
