"""The way into and out of every Trainer call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .report import store_report
from .request import Phase
from .run import Run
from .shutdown import Shutdown, make_report


def _call_and_handle_interrupt(run: Run, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``trainer_fn``. If it is stopped or fails, shut down and raise the exception that it ended with."""
    with interrupt_policy(run):
        with run.active():
            try:
                result = _call(run, trainer_fn, *args, **kwargs)
            except BaseException as error:
                Shutdown(run, error).perform()
                raise
        if run.request.signal is not None:  # it came while the handlers were being put back
            run.set_status("interrupted")
            store_report(run.trainer, make_report(run, late := run.request.exception()))
            raise late
        store_report(run.trainer, make_report(run))
        return result
    return None


@contextmanager
def interrupt_policy(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if run.settings.on_interrupt == "raise" or run.outer is not None:
            raise
        if run.settings.on_interrupt == "exit":
            raise SystemExit(1) from None


def _call(run: Run, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        try:
            run.trainer._signal_connector.received_sigterm = False
            result = run.call(_let_tuner_exit, run, trainer_fn, *args, **kwargs)
            run.finish()
            return result
        finally:
            run.request.phase = Phase.SHIELDED
    except BaseException as error:
        run.request.ending = True
        explained = run.explain(error)
        if explained is error:
            raise
        raise explained from error


def _let_tuner_exit(run: Run, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The Tuner leaves ``fit`` by an exception once it has its answer. That is a normal end."""
    trainer, get = run.trainer, run.lightning.get
    tuner_exit = get(".utilities.exceptions:_TunerExitException")
    try:
        return trainer_fn(*args, **kwargs)
    except tuner_exit:
        pass
    get(".trainer.call:_call_teardown_hook")(trainer)
    trainer._teardown()
    run.set_status("finished")
    trainer.state.stage = None
    return None
