import signal
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.loggers import CSVLogger

STEPS = ["callback", "next callback", "datamodule", "strategy", "logger", "strategy teardown", "loop teardown"]


def _fit(tmp_path, exception, errors, hook="on_train_batch_start"):
    """Ends a fit with ``exception`` while the steps in ``errors`` fail, and returns what it raised and the steps."""
    steps = {name: Mock(side_effect=errors.get(name)) for name in STEPS}
    callbacks = [
        LambdaCallback(on_exception=steps["callback"], **{hook: Mock(side_effect=exception)}),
        LambdaCallback(on_exception=steps["next callback"]),
    ]
    trainer = Trainer(default_root_dir=tmp_path, max_steps=1, callbacks=callbacks, logger=CSVLogger(tmp_path))
    datamodule = BoringDataModule()
    datamodule.on_exception = steps["datamodule"]
    trainer.strategy.on_exception = steps["strategy"]
    trainer.logger.finalize = steps["logger"]
    trainer.strategy.teardown = steps["strategy teardown"]
    trainer.fit_loop.teardown = steps["loop teardown"]
    with pytest.raises(SystemExit if isinstance(exception, KeyboardInterrupt) else type(exception)) as exc_info:
        trainer.fit(BoringModel(), datamodule=datamodule)
    return exc_info.value, steps


def _printed(exception):
    return "".join(traceback.format_exception(type(exception), exception, exception.__traceback__))


@pytest.mark.parametrize("failing", STEPS)
def test_failing_step_skips_nothing(failing, tmp_path):
    """Test that all steps run and that the original exception comes out, with the other one chained."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    exception, error = ValueError("original"), OSError("secondary")
    raised, steps = _fit(tmp_path, exception, {failing: error})

    assert raised is exception
    assert exception.__context__ is error
    assert error.__context__ is None
    assert [step.call_count for step in steps.values()] == [1] * len(STEPS)
    assert signal.getsignal(signal.SIGTERM) is sigterm_handler


def test_all_errors_are_chained_and_the_cause_is_kept(tmp_path):
    exception, cause = ValueError("original"), KeyError("cause")
    exception.__cause__ = cause
    raised, _ = _fit(tmp_path, exception, {name: OSError(f"<{name}>") for name in STEPS})

    assert raised.__cause__ is cause
    assert [name for name in STEPS if f"OSError: <{name}>" in _printed(raised)] == STEPS
    assert _printed(raised).endswith("ValueError: original\n")


def test_raising_the_original_again_makes_no_cycle(tmp_path):
    exception = ValueError("original")

    def wrap(*_):
        raise OSError("wrapper") from exception

    raised, _ = _fit(tmp_path, exception, {"callback": exception, "next callback": wrap})
    assert raised is exception
    assert str(exception.__context__) == "wrapper"
    assert exception.__context__.__cause__ is None
    assert exception.__context__.__context__ is None


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_start"])
def test_keyboard_interrupt_restores_sigint(hook, tmp_path, caplog):
    handlers = [signal.getsignal(signal.SIGINT)]

    def fail():
        handlers.append(signal.getsignal(signal.SIGINT))
        raise OSError("secondary")

    raised, _ = _fit(tmp_path, KeyboardInterrupt(), {"strategy teardown": fail}, hook)
    assert raised.code == 1
    assert handlers == [signal.getsignal(signal.SIGINT), signal.SIG_IGN]
    assert "OSError: secondary" in caplog.text


def test_keyboard_interrupt_outside_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool:
        raised, steps = pool.submit(_fit, tmp_path, KeyboardInterrupt(), {}).result()
    assert raised.code == 1
    steps["loop teardown"].assert_called_once()
