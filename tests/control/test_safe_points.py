import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.utilities.exceptions import SIGTERMException

from support.jobs import output, signal_group, signal_self, wait_for
from support.training import At, Model, Spy, loader, make_trainer, weights, workers

pytestmark = pytest.mark.short


@pytest.mark.parametrize("send", [signal_group, signal_self])
@pytest.mark.parametrize(
    ("signum", "kind", "code"),
    [
        (signal.SIGTERM, SIGTERMException, 143),
        (signal.SIGHUP, SIGTERMException, 129),
        (signal.SIGINT, KeyboardInterrupt, None),
    ],
)
def test_each_signal_ends_as_the_table_says(signum, kind, code, send):
    model, trainer = Model(), make_trainer(At("on_before_backward", lambda: send(signum), nth=2))
    with pytest.raises(kind) as caught:
        trainer.fit(model, loader(64, num_workers=2))
    report = last_report(trainer)
    assert type(caught.value) is kind and getattr(caught.value, "code", None) == code
    assert trainer.received_sigterm == (signum == signal.SIGTERM)
    assert (report.signal, report.step, model.calls["on_train_end"]) == (signum.name, 2, 1)
    assert report.workers_left_in_time and {step.outcome for step in report.steps} == {"done"}
    assert Path(report.checkpoint).exists() and not workers()


class SignalledSGD(torch.optim.SGD):
    """Updates one tensor at a time, with a signal after the first in step ``at``."""

    at, steps = None, 0

    def step(self, closure):
        closure()
        self.steps += 1
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.data -= 0.1 * parameter.grad
            if (self.steps, number) == (self.at, 0):
                signal_self()


@pytest.mark.fault(r"assert \(\{'net.0.weig")
def test_a_signal_inside_the_optimizer_leaves_the_weights_of_a_whole_step():
    def train(at, **options):
        pl.seed_everything(0)
        model = Model()
        optimizer = SignalledSGD(model.parameters())
        optimizer.at, model.configure_optimizers = at, lambda: optimizer
        try:
            make_trainer(**options).fit(model, loader())
        except (KeyboardInterrupt, SystemExit):
            return weights(model), True
        return weights(model), False

    assert train(at=3) == (train(at=None, max_steps=3)[0], True)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.fault(r"assert \(4, 1\) == \(6, 2\)")
def test_accumulation_finishes_first(signum):
    spy = At("on_train_batch_start", lambda: signal_self(signum), nth=4)
    trainer = make_trainer(spy, accumulate_grad_batches=3)
    with pytest.raises((KeyboardInterrupt, SIGTERMException)):
        trainer.fit(Model(), loader(64))
    assert (spy.calls["on_train_batch_end"], trainer.global_step) == (6, 2)


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_evaluation_is_cut_between_batches(call):
    stage = {"validate": "validation"}.get(call, call)
    model, spy = Model(), At(f"on_{stage}_batch_start", lambda: signal_group(signal.SIGINT), nth=2)
    trainer = make_trainer(spy, enable_progress_bar=True)
    with pytest.raises(KeyboardInterrupt):
        getattr(trainer, call)(model, loader(64, num_workers=2))
    assert (spy.calls[f"on_{stage}_batch_end"], spy.calls["on_exception"], spy.calls["on_train_end"]) == (2, 1, 0)
    assert model.training and not workers() and last_report(trainer).call == call
    again, fresh = (getattr(each, call)(model, loader()) for each in (trainer, make_trainer()))
    assert str(again) == str(fresh)


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters()) for index in (0, 2)]


class OwnFetching(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])


@pytest.mark.parametrize(("model", "step"), [(TwoOptimizers, 4), (OwnFetching, 3)])
def test_other_kinds_of_step_are_finished(model, step):
    trainer = make_trainer(At("on_before_backward", signal_self, nth=3))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model(), loader(64, num_workers=1))
    assert trainer.global_step == step


def test_a_stop_before_the_loops_takes_effect_at_once():
    went_on = []
    trainer = make_trainer(At("setup", lambda: (signal_self(), went_on.append(True))))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), loader())
    assert not went_on and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.fault("DID NOT RAISE")
def test_a_signal_in_a_finalizer_is_not_dropped():
    class Garbage:
        def __del__(self):
            signal_self()

    for hook in ("setup", "on_train_batch_end"):
        with pytest.raises(KeyboardInterrupt):
            make_trainer(At(hook, Garbage)).fit(Model(), loader())
    assert "Exception ignored" not in output()


def test_a_call_inside_a_hook_is_part_of_the_step():
    inner = At("on_test_batch_start", signal_self)
    trainer = make_trainer(At("on_train_batch_end", lambda: make_trainer(inner).test(Model(), loader())))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), loader())
    assert inner.calls["on_test_end"] == 1
    assert last_report(trainer).step == 1 and last_report(trainer).checkpoint


def test_a_fit_on_another_thread_touches_no_handler_and_hears_its_workers():
    signalled, caught, handlers = threading.Event(), [], []

    def pause():
        handlers.append(signal.getsignal(signal.SIGINT))
        signalled.set()
        wait_for(lambda: "Ctrl+C" in output(), 10)

    model, trainer = Model(), make_trainer(At("on_train_batch_end", pause, nth=3))

    def fit():
        try:
            trainer.fit(model, loader(64, num_workers=2))
        except BaseException as error:
            caught.append(error)

    thread = threading.Thread(target=fit)
    thread.start()
    assert signalled.wait(60)
    with pytest.raises(KeyboardInterrupt):
        signal_group(signal.SIGINT)
        threading.Event().wait(10)
    thread.join()
    assert handlers == [signal.default_int_handler] and [type(error) for error in caught] == [KeyboardInterrupt]
    assert (trainer.global_step, model.calls["on_train_end"], workers()) == (3, 1, [])


class CliModel(Model):
    def train_dataloader(self):
        return loader(num_workers=1)

    def on_train_batch_end(self, *args):
        signal_group(signal.SIGTERM)


def test_lightning_cli():
    from pytorch_lightning.cli import LightningCLI

    sys.argv = ["train.py"]
    with pytest.raises(SIGTERMException) as caught:
        LightningCLI(CliModel, args=["fit", "--trainer.max_epochs=2"])
    assert caught.value.code == 143
    assert len(list(Path().rglob("interrupted-epoch=0-step=1.ckpt"))) == 1


def test_an_optuna_trial_is_closed():
    import optuna

    study, spy = optuna.create_study(), Spy()
    with pytest.raises(KeyboardInterrupt):
        study.optimize(lambda _: make_trainer(spy, At("on_train_batch_end", signal_self)).fit(Model(), loader()), 3)
    assert [trial.state.name for trial in study.trials] == ["FAIL"] and spy.calls["on_train_end"] == 1


def test_a_closed_stdout_skips_no_step():
    def close_and_stop():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        signal_self()

    model = Model()
    chatty = [At(hook, lambda: print("hello", flush=True)) for hook in ("on_train_batch_end", "on_train_end")]
    trainer = make_trainer(
        At("on_before_backward", close_and_stop), *chatty, pl.callbacks.TQDMProgressBar(), enable_progress_bar=True
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, loader())
    report = last_report(trainer)
    assert report.checkpoint and {step.outcome for step in report.steps} == {"done"}
