"""The layers "safe stops" and "workers": the safe points of Lightning's loops, and the start of torch's workers."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess

from ...base.torch_internals import seams as torch_seams
from ...base.torch_internals.workers import is_loader_worker
from ...control.call import AT_SAFE_POINT
from ...control.peers import Point
from ...lightning.internals import control_seams, seams
from ...lightning.internals.loops import is_at_last_batch
from ...lightning.run import Run, current_run
from ..patch import Method, Patch, during_run


def _start_epoch(run: Run, original: Method, loop: object) -> None:
    run.safe_points.before_epoch()
    original(loop)


def _train_batch(original: Method) -> Method:
    """Every training step pays for this one and the next, so they do without ``during_run``."""

    def advance(loop: object, data_fetcher: object) -> None:
        if (run := current_run()) is None:
            original(loop, data_fetcher)
        else:
            run.safe_points.before_batch()
            run.host.call_step(original, loop, data_fetcher)

    return advance


def _fetch(original: Method) -> Method:
    def fetch(loaders: object) -> object:
        try:
            return original(loaders)
        except Exception as error:
            if not isinstance(error, StopIteration) and (run := current_run()) is not None:
                run.waiting.blame_stop_for(error)
            raise

    return fetch


def _run_evaluation(run: Run, original: Method, loop: object) -> object:
    run.safe_points.in_evaluation(Point.TRAINING)
    return original(loop)


def _evaluate_batch(run: Run, original: Method, /, loop: object, *args: object, **kwargs: object) -> None:
    run.host.call_step(original, loop, *args, **kwargs)
    if not is_at_last_batch(loop):  # an evaluation that is complete is worth its end
        run.safe_points.in_evaluation(Point.EVALUATED_BATCH)


def _save(run: Run, original: Method, /, *args: object, **kwargs: object) -> None:
    original(*args, **kwargs)
    run.note_progress()


def _check_time(run: Run, original: Method, timer: object, trainer: object) -> None:
    run.host.check_time(lambda: original(timer, trainer))


def _with_short_stops(call: Method) -> Method:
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


SAFE_STOPS = (
    Patch(seams.START_EPOCH, during_run(_start_epoch)),
    Patch(seams.TRAIN_BATCH, _train_batch),
    Patch(seams.EVALUATION_LOOP, during_run(_run_evaluation)),
    Patch(seams.PREDICTION_LOOP, during_run(_run_evaluation)),
    Patch(seams.EVALUATE_BATCH, during_run(_evaluate_batch)),
    Patch(seams.PREDICT_BATCH, during_run(_evaluate_batch)),
    Patch(seams.ITERATE, _fetch),
    Patch(seams.FETCH, _fetch),
    Patch(control_seams.CHECK_TIME, during_run(_check_time)),
    Patch(seams.TRAINER_SAVES, during_run(_save)),
    *(Patch(seam, _with_short_stops) for seam in seams.PUBLIC_CALLS),
    *map(Patch, seams.CALLED_BY_STOPS),
)


def _start_process(run: Run, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    if not (is_loader_worker(process) and run.listener.signals):
        return start(process)
    run.waiting.before_worker_start()
    return run.workers.start(process, lambda: start(process))


def _watch(run: Run, original: Method, /, iterator: object, loader: object, *args: object, **kwargs: object) -> None:
    original(iterator, loader, *args, **kwargs)
    run.workers.watch(iterator, loader)


WORKERS = (
    Patch(torch_seams.START_PROCESS, during_run(_start_process)),
    Patch(torch_seams.BUILD_ITERATOR, during_run(_watch)),
    Patch(torch_seams.RESET_ITERATOR, during_run(_watch)),
    *map(Patch, torch_seams.CALLED_BY_WORKERS),
)
