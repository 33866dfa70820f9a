"""Ends a run well when it is interrupted or fails. The Trainer and its loops call these functions directly.

Outside a run that ``handles`` accepts, each of them does nothing.
"""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

from torch.utils.data import DataLoader

from .core.call import _call_and_handle_interrupt
from .core.namespace import LIGHTNING
from .core.recovery import forget_unfinished_epoch
from .core.report import last_report
from .core.run import Run, current_run
from .core.settings import Settings


def handles(trainer: Any) -> bool:
    """With several ranks a hook may call a collective that the others never reach, so those runs end as before."""
    return trainer.strategy.launcher is None and trainer.world_size == 1


def call(trainer: Any, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = Run(trainer, LIGHTNING, Settings(on_interrupt="exit"), signals=[int(signal.SIGINT)])
    return _call_and_handle_interrupt(run, trainer_fn, *args, **kwargs)


def enter_loops() -> None:
    if run := current_run():
        run.enter_loops()


def start_training() -> bool:
    """Returns whether the ``on_train_start`` hooks have been called."""
    if run := current_run():
        if last_report(run.trainer) is not None and run.trainer.ckpt_path is None:
            forget_unfinished_epoch(run.trainer.fit_loop)
        run.hooks.start_training()
    return run is not None


def end_training() -> bool:
    """Returns whether the ``on_train_end`` hooks have been called."""
    if run := current_run():
        run.hooks.end_training()
    return run is not None


def before_epoch() -> None:
    if run := current_run():
        run.training_point()


def before_batch(epoch_loop: Any) -> None:
    if run := current_run():
        run.batch_point(epoch_loop)


def enter_evaluation(loop: Any) -> None:
    if run := current_run():
        run.enter_evaluation(loop)


def evaluated_batch(loop: Any) -> None:
    if run := current_run():
        run.evaluated_batch(loop)


def leave_evaluation() -> None:
    if run := current_run():
        run.leave_evaluation()


def note_closed(part: object) -> None:
    """A logger, the profiler or the Trainer is being closed, which a shutdown must not do again."""
    if run := current_run():
        run.closed.add(id(part))


def note_swap(averaging: Any) -> None:
    if (run := current_run()) and not run.stop.ending:
        run.recovery.note_swap(averaging)


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """``iter(loader)``, with workers that pass SIGINT on instead of dying of it."""
    run = current_run()
    if run is None or not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    own = loader.multiprocessing_context
    loader.multiprocessing_context = _ProtectingContext(own or multiprocessing.get_context(), run)
    try:
        iterator = iter(loader)
    finally:
        loader.multiprocessing_context = own
    run.workers.watch(iterator, loader)
    return iterator


class _ProtectingContext(BaseContext):
    def __init__(self, context: Any, run: Run) -> None:
        self._context = context
        self._run = run

    def get_context(self, method: str | None = None) -> Any:
        return self._context.get_context(method)

    def Process(self, **options: Any) -> Any:
        process = self._context.Process(**options)

        def start() -> None:
            del process.start  # a spawned process is pickled
            self._run.workers.start(process, process.start)

        process.start = start
        return process
