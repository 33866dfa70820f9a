import signal
import traceback

import pytest
import pytorch_lightning as pl
from lightning_graceful import last_report
from pytorch_lightning.loggers import CSVLogger

from support.jobs import output, signal_self
from support.training import At, Model, Spy, loader, make_trainer, raiser

pytestmark = pytest.mark.short


class CountingLogger(CSVLogger):
    def __init__(self, error=None):
        super().__init__(".")
        self.statuses, self.error = [], error

    def finalize(self, status):
        self.statuses.append(status)
        if self.error:
            raise self.error


def hooks_of_fit():
    spy = Spy()
    make_trainer(spy, num_sanity_val_steps=1).fit(Model(), loader(), loader())
    return list(spy.calls)


@pytest.mark.parametrize("broken", [None, "on_exception", "on_train_end"])
@pytest.mark.parametrize("fault", ["error", "SystemExit", "SIGINT"])
@pytest.mark.sampled(every=4)
def test_a_fault_in_every_hook_of_fit(fault, broken):
    hooks = hooks_of_fit()
    assert len(hooks) > 20
    handlers = {signum: signal.getsignal(signum) for signum in signal.valid_signals()}
    for hook in hooks:
        error = {"error": ValueError(hook), "SystemExit": SystemExit(3), "SIGINT": KeyboardInterrupt()}[fault]
        first, last, model, logger = Spy(), Spy(), Model(), CountingLogger()
        faulty = At(hook, signal_self if fault == "SIGINT" else raiser(error))
        breaking = At(broken, raiser(OSError("broken hook")))
        trainer = make_trainer(first, faulty, breaking, last, num_sanity_val_steps=1, logger=logger)
        if broken == "on_train_end" and (hook in ("on_fit_end", "teardown") or (fault, hook) == ("SIGINT", broken)):
            error = OSError()  # the broken hook gets there first
        with pytest.raises(type(error)) as caught:
            trainer.fit(model, loader(), loader())
        assert type(caught.value) is type(error), hook
        assert caught.value is error or isinstance(error, KeyboardInterrupt | OSError), hook
        for receiver in (first, faulty, breaking, last, model):
            assert receiver.calls["on_train_end"] == receiver.calls["on_train_start"] <= 1, hook
        assert first.calls["on_exception"] == last.calls["on_exception"] == 1, hook
        assert len(logger.statuses) == 1, hook
        assert ("broken hook" in "".join(traceback.format_exception(caught.value))) == bool(breaking.calls[broken]), (
            hook
        )
        assert trainer.interrupted and trainer.state.stage is None
        assert {signum: signal.getsignal(signum) for signum in handlers} == handlers, hook


@pytest.mark.parametrize(
    "hook", ["training_step", "validation_step", "configure_optimizers", "on_train_start", "backward"]
)
@pytest.mark.fault(r"assert 0 == \('training_step' !=")
def test_an_error_in_the_module(hook):
    spy, model, error = Spy(), Model(), ValueError()
    setattr(model, hook, raiser(error))
    with pytest.raises(ValueError) as caught:
        make_trainer(spy).fit(model, loader(), loader())
    assert caught.value is error
    assert spy.calls["on_train_end"] == model.calls["on_train_end"] == (hook != "configure_optimizers")


@pytest.mark.fault("OSError: datamodule")
def test_every_step_runs_in_order_although_all_fail():
    class Data(pl.LightningDataModule):
        on_exception = raiser(OSError("datamodule"))

        def train_dataloader(self):
            return loader()

    loggers = [CountingLogger(OSError("logger")), CountingLogger()]
    model = Model()
    model.on_train_end = raiser(SystemExit("module"))
    trainer = make_trainer(At("on_train_batch_start", raiser(ValueError("step")), nth=6), logger=loggers)
    trainer.strategy.on_exception = raiser(OSError("strategy"))
    trainer.strategy.teardown = raiser(OSError("strategy teardown"))
    with pytest.raises(ValueError):
        trainer.fit(model, Data())
    report = last_report(trainer)
    assert (report.call, report.reason, report.exception) == ("fit", "failed", "ValueError: step")
    assert (report.epoch, report.step) == (1, 5) and report.checkpoint.endswith("interrupted-epoch=1-step=5.ckpt")
    failed = [step.name for step in report.steps if step.outcome == "failed"]
    assert failed == [
        *("Data.on_exception", "SingleDeviceStrategy.on_exception", "Model.on_train_end"),
        *("CountingLogger.finalize", "SingleDeviceStrategy.teardown"),
    ]
    assert all(step.seconds >= 0 for step in report.steps) and report.steps[-1].outcome == "done"
    assert [logger.statuses for logger in loggers] == [["failed"], ["failed"]]
    assert all(f"Shutdown step '{name}' failed" in output() for name in failed)


def test_success_runs_each_hook_once_and_no_teardown_hook_follows_a_failure():
    spy = Spy()
    trainer = make_trainer(spy)
    trainer.fit(Model(), loader())
    assert (spy.calls["on_train_end"], spy.calls["on_exception"], trainer.interrupted) == (1, 0, False)
    faulty = At("on_train_batch_end", raiser(ValueError()))
    with pytest.raises(ValueError):
        make_trainer(faulty).fit(Model(), loader())
    assert faulty.calls["on_fit_end"] == faulty.calls["teardown"] == 0


@pytest.mark.fault(r"\['success', 'failed'\]")
def test_a_logger_that_fails_at_a_normal_end_is_not_finalized_again():
    loggers = [CountingLogger(OSError()), CountingLogger()]
    with pytest.raises(OSError):
        make_trainer(logger=loggers).fit(Model(), loader())
    assert [logger.statuses for logger in loggers] == [["success"], ["failed"]]
