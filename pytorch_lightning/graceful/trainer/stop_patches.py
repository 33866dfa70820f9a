"""The layers "safe stops" and "workers": the safe points of Lightning's loops, and the start of torch's workers."""

from collections.abc import Callable
from functools import cache, wraps
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from ..stopping.call import AT_SAFE_POINT
from ..stopping.peers import Point
from ..stopping.run import Run, current_run
from ..torch_internals.workers import BASE_ITERATOR, RELIED_ON, is_loader_worker
from .patch import EPOCH, EVALUATION, FIT, PREDICTION, Original, Patch, during_run

if TYPE_CHECKING:
    from pytorch_lightning.loops.evaluation_loop import _EvaluationLoop
    from pytorch_lightning.profilers import Profiler


def _start_epoch(run: Run, original: Original, loop: object) -> None:
    run.before_epoch()
    original(loop)


def _train_batch(original: Original) -> Original:
    """Every training step pays for this one and the next, so they do without ``during_run``."""

    def advance(loop: object, data_fetcher: object) -> None:
        if (run := current_run()) is not None:
            run.before_batch()
        original(loop, data_fetcher)

    return advance


def _fetch(original: Original) -> Original:
    def fetch(loaders: object) -> object:
        try:
            return original(loaders)
        except Exception as error:
            if not isinstance(error, StopIteration) and (run := current_run()) is not None:
                run.blame_stop_for(error)
            raise

    return fetch


def _run_evaluation(run: Run, original: Original, loop: object) -> object:
    run.in_evaluation(Point.TRAINING)
    return original(loop)


def _evaluate_batch(run: Run, original: Original, /, loop: "_EvaluationLoop", *args: object, **kwargs: object) -> None:
    original(loop, *args, **kwargs)
    if not loop.batch_progress.is_last_batch:  # an evaluation that is complete is worth its end
        run.in_evaluation(Point.EVALUATED_BATCH)


def _save(run: Run, original: Original, /, *args: object, **kwargs: object) -> None:
    original(*args, **kwargs)
    run.note_progress()


@cache
def count_actions_of(kind: type["Profiler"]) -> None:
    """A profiler hears of the end of every hook and every fetch. Only a run with a deadline listens in."""
    stop = kind.stop

    @wraps(stop)
    def stop_and_count(profiler: "Profiler", action_name: str) -> None:
        if (run := current_run()) is not None:
            run.note_progress()
        stop(profiler, action_name)

    kind.stop = stop_and_count  # type: ignore[method-assign, assignment]


def _with_short_stops(call: Original) -> Original:
    """A stop at a safe point has no place worth showing, so its traceback ends with the caller's line."""

    def shortened(*args: object, **kwargs: object) -> object:
        try:
            return call(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit) as error:
            if vars(error).pop(AT_SAFE_POINT, False) and error.__traceback__ is not None:
                error.__traceback__.tb_next = None  # Python 3.10 raises with the one that it has caught
                error.__traceback__ = None
            raise

    return shortened


_COMBINED = ".utilities.combined_loader:CombinedLoader"

SAFE_STOPS = (
    Patch(f"{FIT}.on_advance_start", "self", during_run(_start_epoch)),
    Patch(f"{EPOCH}.advance", "self data_fetcher .batch_progress", _train_batch),
    Patch(f"{EVALUATION}.run", "self", during_run(_run_evaluation)),
    Patch(f"{PREDICTION}.run", "self", during_run(_run_evaluation)),
    Patch(f"{EVALUATION}._evaluation_step", "self batch .batch_progress", during_run(_evaluate_batch)),
    Patch(f"{PREDICTION}._predict_step", "self batch .batch_progress", during_run(_evaluate_batch)),
    Patch(f"{_COMBINED}.__iter__", "self", _fetch),
    Patch(f"{_COMBINED}.__next__", "self", _fetch),
    Patch(".trainer.trainer:Trainer.save_checkpoint", "self", during_run(_save)),
    *(Patch(f".trainer.trainer:Trainer.{fn}", "", _with_short_stops) for fn in ("fit", "validate", "test", "predict")),
    Patch(f"{EPOCH}._should_accumulate", "self"),
    Patch(".loops.fetchers:_DataLoaderIterDataFetcher"),
)


def _start_process(run: Run, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    if not (is_loader_worker(process) and run.listener.signals):
        return start(process)
    run.before_worker_start()
    return run.workers.start(process, lambda: start(process))


def _watch(run: Run, original: Original, /, iterator: object, loader: object, *args: object, **kwargs: object) -> None:
    original(iterator, loader, *args, **kwargs)
    run.workers.watch(iterator, loader)


WORKERS = (
    Patch("multiprocessing.process:BaseProcess.start", "self", during_run(_start_process)),
    Patch(f"{BASE_ITERATOR}.__init__", "self loader", during_run(_watch)),
    Patch(f"{BASE_ITERATOR}._reset", "self loader", during_run(_watch)),
    *(Patch(target, parameters) for target, parameters in RELIED_ON.items()),
)
