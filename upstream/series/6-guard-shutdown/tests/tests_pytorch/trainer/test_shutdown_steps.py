import logging
import signal
from unittest.mock import Mock

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.loggers import CSVLogger

STEPS = ["callback", "next callback", "datamodule", "strategy", "logger", "strategy teardown", "loop teardown"]


@pytest.fixture(autouse=True)
def _default_sigint_handler():
    # a shell starts background jobs with SIGINT ignored
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def _fit(tmp_path, exception, side_effects):
    """Ends a fit with ``exception``, and returns what came out and how often each step of the shutdown ran."""
    steps = {name: Mock(side_effect=side_effects.get(name)) for name in STEPS}
    callbacks = [
        LambdaCallback(on_exception=steps["callback"], on_train_batch_start=Mock(side_effect=exception)),
        LambdaCallback(on_exception=steps["next callback"]),
    ]
    trainer = Trainer(max_steps=1, callbacks=callbacks, logger=CSVLogger(tmp_path), enable_progress_bar=False)
    datamodule = BoringDataModule()
    datamodule.on_exception = steps["datamodule"]
    trainer.strategy.on_exception = steps["strategy"]
    trainer.logger.finalize = steps["logger"]
    trainer.strategy.teardown = steps["strategy teardown"]
    trainer.fit_loop.teardown = steps["loop teardown"]
    with pytest.raises((Exception, SystemExit, KeyboardInterrupt)) as exc_info:
        trainer.fit(BoringModel(), datamodule=datamodule)
    return exc_info.value, [step.call_count for step in steps.values()]


@pytest.fixture
def logged(monkeypatch):
    """The errors that the shutdown logs."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(record.exc_info[1])
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.trainer.call"), "handlers", [handler])
    return errors


@pytest.mark.parametrize("failing", STEPS)
def test_failing_step_skips_and_hides_nothing(failing, tmp_path, logged):
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    exception, error = ValueError("original"), OSError("secondary")
    raised, calls = _fit(tmp_path, exception, {failing: error})

    assert raised is exception, "the original exception was hidden"
    assert calls == [1] * len(STEPS)
    assert signal.getsignal(signal.SIGTERM) is sigterm_handler
    # each traceback tells what happened, in that order
    assert logged == [error]
    assert error.__context__ is exception
    assert (exception.__context__, exception.__cause__) == (None, None)


def test_failing_steps_after_ctrl_c(tmp_path, logged):
    errors = {name: OSError(name) for name in STEPS}
    raised, _ = _fit(tmp_path, KeyboardInterrupt(), errors)
    assert repr(raised) == "SystemExit(1)", "the original exception was hidden"
    assert logged == list(errors.values())


def _exit(*_):
    raise SystemExit(99)


def _press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def _raise_again(trainer, pl_module, exception):
    raise exception


def _translate(trainer, pl_module, exception):
    raise LookupError from exception


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (_exit, "SystemExit(99)"),
        (_press_ctrl_c, "KeyboardInterrupt()"),
        (_raise_again, "ValueError()"),
        (_translate, "LookupError()"),
    ],
)
def test_hook_can_leave_on_purpose(hook, expected, tmp_path, logged):
    raised, calls = _fit(tmp_path, ValueError(), {"callback": hook})
    assert repr(raised) == expected
    assert calls == [1] + [0] * (len(STEPS) - 1)
    assert not logged


def test_failing_teardown_of_a_finished_run_is_raised(tmp_path):
    error = OSError()
    raised, _ = _fit(tmp_path, None, {"strategy teardown": [error, None]})
    assert raised is error
