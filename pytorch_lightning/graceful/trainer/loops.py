"""Wrappers that give Lightning's loops their safe points, and tell the run how far a normal end has got."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from ..stopping.report import last_report
from ..stopping.run import Run, current_run
from ..stopping.shadowing import shadowed
from .recovery import forget_unfinished_epoch

Original = Callable[..., Any]


def enter_loops(run: Run, original: Original, connector: Any) -> None:
    """In the place of Lightning's own handlers, one of which broadcasts, and one of which saves in mid-step."""
    if run.outer is None:
        run.listener.take_handlers()  # `setup` may have installed a SIGTERM handler
        run.listener.remember_handlers()
    run.is_restored = True
    run.enter_loops()


def run_fit_loop(run: Run, original: Original, loop: Any) -> None:
    if last_report(run.trainer) is not None and run.trainer.ckpt_path is None and not run.is_tuning:
        forget_unfinished_epoch(loop)
    original(loop)


def start_epoch(run: Run, original: Original, loop: Any) -> None:
    run.training_point()
    original(loop)


def with_batch_point(original: Original) -> Original:
    """Every training step pays for this one, so it does without the general wrapper."""

    @wraps(original)
    def advance(loop: Any, data_fetcher: Any) -> None:
        run = current_run()
        if run is not None and (run.request.signal is not None or not run.can_stop_alone):
            run.batch_point(loop)
        original(loop, data_fetcher)

    return advance


def run_evaluation(run: Run, original: Original, loop: Any) -> Any:
    run.enter_evaluation(loop)
    results = original(loop)
    run.leave_evaluation()
    return results


def evaluate_batch(run: Run, original: Original, loop: Any, *args: Any) -> None:
    original(loop, *args)
    run.evaluated_batch(loop)


def skip(run: Run, original: Original, *args: Any) -> None:
    """For Lightning's broadcast before every batch."""


def tear_down(run: Run, original: Original, trainer: Any) -> None:
    original(trainer)
    run.closed.add(id(trainer))


def call_teardown_hooks(run: Run, original: Original, trainer: Any) -> None:
    with ExitStack() as undo:
        for owner, name in [*((logger, "finalize") for logger in trainer.loggers), (trainer.profiler, "describe")]:
            undo.enter_context(shadowed(owner, name, partial(_note_closed, owner, getattr(owner, name))))
        original(trainer)


def _note_closed(owner: Any, close: Original, *args: Any, **kwargs: Any) -> Any:
    if (run := current_run()) is not None:
        run.closed.add(id(owner))
    return close(*args, **kwargs)


class FitLoopCalls:
    """Stands in for the ``call`` module inside ``fit_loop``, so that the training batches' hooks pay nothing."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        function, run = getattr(self._call, name), current_run()
        if run is None or name not in ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook"):
            return function
        paired = {"on_train_start": run.hooks.start_training, "on_train_end": run.hooks.end_training}

        def call_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
            if hook_name not in paired:
                return function(trainer, hook_name, *args, **kwargs)
            # Callbacks come first, and that one call now covers the module and the strategy too.
            return paired[hook_name]() if name == "_call_callback_hooks" else None

        return call_hook
