"""The patches of the layers "continuing runs" and "exact resume"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ...base.torch_internals import seams as torch_seams
from ...base.torch_internals.loader_iterators import LoaderIterator
from ...base.torch_internals.workers import is_loader_worker
from ...lightning.fit import Fit
from ...lightning.internals import seams
from ...lightning.internals.loggers.csv_log import add_columns
from ...lightning.internals.loggers.files import noting_choice
from ...lightning.loop_driver import LoopDriver
from ...lightning.resuming.introduction import introduced
from ...lightning.resuming.start import FitStart
from ...lightning.run import Run, current_run
from ...state.data.worker_states import worker_states_of
from ..patch import Method, Patch, during_run

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import ModelCheckpoint

P = ParamSpec("P")
R = TypeVar("R")
_fits: dict[Run | None, Fit] = {}


@contextmanager
def following(run: Run, *, is_exact: bool) -> Iterator[None]:
    fit = _fits[run] = Fit(run, is_exact=is_exact)
    run.safe_points.save_with(fit.stops)
    try:
        yield
    except BaseException as error:
        _fits.pop(run).close(error)
        raise
    _fits.pop(run).close(None)


def current_fit() -> Fit | None:
    return _fits.get(current_run())


def during_fit(
    wrapper: Callable[Concatenate[Fit, Callable[[], R], P], R],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A ``wrap`` that calls ``wrapper(fit, proceed, *args)``, where ``proceed()`` makes the original call."""

    def wrap(original: Callable[P, R]) -> Callable[P, R]:
        def replacement(*args: P.args, **kwargs: P.kwargs) -> R:
            if (fit := _fits.get(current_run())) is None:
                return original(*args, **kwargs)
            return wrapper(fit, lambda: original(*args, **kwargs), *args, **kwargs)

        return replacement

    return wrap


def _in_loops(method: Callable[[LoopDriver, Callable[[], R]], R]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    return during_fit(lambda fit, proceed, *_, **__: method(fit.loops, proceed))


def _at_start(method: Callable[[FitStart, Callable[[], R]], R]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    return during_fit(lambda fit, proceed, *_, **__: method(fit.start, proceed))


def _introducing(original: Method) -> Method:
    def call(trainer: "Trainer", trainer_fn: object, *args: object, **kwargs: object) -> object:
        with introduced(trainer, args):
            return original(trainer, trainer_fn, *args, **kwargs)

    return call


def _parse_ckpt_path(
    fit: Fit, proceed: Callable[[], object], /, connector: object, state_fn: object, ckpt_path: object, **_: object
) -> object:
    return fit.start.parse_ckpt_path(ckpt_path, proceed)


def _make_plan(fit: Fit, proceed: Callable[[], None], trainer: "Trainer") -> None:
    fit.start.make_plan()
    proceed()


def _load(original: Method) -> Method:
    def resume_start(connector: object, checkpoint_path: object = None, *args: object, **kwargs: object) -> None:
        def load(path: object) -> None:
            original(connector, path, *args, **kwargs)

        return load(checkpoint_path) if (fit := current_fit()) is None else fit.start.load(checkpoint_path, load)

    return resume_start


def _search(fit: Fit, proceed: Callable[[], object], /, *_: object, **__: object) -> object:
    with fit.start.searching():
        return proceed()


def _set_up_data(fit: Fit, proceed: Callable[[], None], loop: object) -> None:
    return fit.loops.data.set_up(loop, proceed) if fit.loops.follows else proceed()


def _train_batch(original: Method) -> Method:
    """Each step pays for this one, so it does without the general wrapper."""

    def advance(loop: object, data_fetcher: object) -> None:
        if (fit := _fits.get(current_run())) is None or not fit.loops.watches_batches:
            original(loop, data_fetcher)
            return
        fit.loops.before_batch()
        original(loop, data_fetcher)
        fit.loops.after_batch()

    return advance


def _iterate(fit: Fit, proceed: Callable[[], object], combined: object) -> object:
    return fit.loops.iterate(combined, proceed)


def _ask_for_states(fit: Fit, proceed: Callable[[], object], combined: object) -> object:
    return fit.loops.data.ask_for_states(proceed)


def _build_iterator(fit: Fit, proceed: Callable[[], None], iterator: LoaderIterator, loader: object) -> None:
    proceed()
    if (opening := fit.loops.data.opening()) is not None and opening.loader is loader:
        opening.adopt(iterator)


def _reset_iterator(
    fit: Fit, proceed: Callable[[], None], iterator: LoaderIterator, loader: object, first_iter: bool = False
) -> None:
    if not first_iter:
        for followed in fit.loops.data.followed():
            followed.note_reset(iterator)
        if (workers := worker_states_of(iterator)) is not None:
            workers.passes += 1
    proceed()


def _start_process(fit: Fit, proceed: Callable[[], None], process: BaseProcess) -> None:
    opening = fit.loops.data.opening()
    if opening is not None and is_loader_worker(process) and (workers := worker_states_of(opening.built)) is not None:
        workers.equip(process)
    proceed()


def _checkpointer_saves(
    fit: Fit, proceed: Callable[[], None], /, checkpointer: "ModelCheckpoint", *_: object, **__: object
) -> None:
    with fit.saves.saving_by(checkpointer):
        proceed()


def _may_remove(
    fit: Fit,
    proceed: Callable[[], bool],
    /,
    checkpointer: object,
    trainer: object,
    previous: str,
    *_: object,
    **__: object,
) -> bool:
    return fit.start.may_remove(previous, proceed)


def _trainer_saves(
    fit: Fit, proceed: Callable[[], None], /, trainer: "Trainer", filepath: object, *_: object, **__: object
) -> None:
    if trainer is not fit.trainer:
        return proceed()
    with fit.saves.saving_to(filepath):
        return proceed()


def _dump(
    fit: Fit, proceed: Callable[[], dict[str, object]], connector: object, weights_only: bool | None = None
) -> dict[str, object]:
    return fit.saves.dump_checkpoint(proceed, is_weights_only=bool(weights_only))


CONTINUING = (
    # Loading
    Patch(seams.CALL, _introducing),
    Patch(seams.PARSE_CKPT_PATH, during_fit(_parse_ckpt_path)),
    Patch(seams.FIRST_USE_OF_LOGGERS, during_fit(_make_plan)),
    Patch(seams.LOAD_CHECKPOINT, _load),
    Patch(seams.RESTORE_MODULES, _at_start(FitStart.restore_modules)),
    Patch(seams.RESTORE_TRAINING, _at_start(FitStart.restore_training)),
    *(Patch(seam, during_fit(_search)) for seam in seams.SEARCHES),
    # The loops
    Patch(seams.FIT_LOOP, _in_loops(LoopDriver.run_fit_loop)),
    Patch(seams.START_EPOCH, _in_loops(LoopDriver.start_epoch)),
    Patch(seams.TRAIN_BATCH, _train_batch),
    # Saving
    Patch(seams.CHECKPOINTER_SAVES, during_fit(_checkpointer_saves)),
    Patch(seams.MAY_REMOVE, during_fit(_may_remove)),
    Patch(seams.TRAINER_SAVES, during_fit(_trainer_saves)),
    Patch(seams.DUMP, during_fit(_dump)),
    # The loggers
    *(Patch(seam, noting_choice) for seam in seams.NEXT_VERSION),
    Patch(seams.ADD_COLUMNS, during_run(lambda run, *args, **kwargs: add_columns(*args, **kwargs))),
    *map(Patch, seams.CALLED_BY_CONTINUING),
)
EXACT_RESUME = (
    # The loops
    Patch(seams.SANITY_CHECK, _in_loops(LoopDriver.sanity_check)),
    Patch(seams.IS_FIT_DONE, _in_loops(LoopDriver.is_fit_done)),
    Patch(seams.START_TRAINING, _in_loops(LoopDriver.start_training)),
    Patch(seams.END_EPOCH, _in_loops(LoopDriver.end_epoch)),
    Patch(seams.START_LOADERS, _in_loops(LoopDriver.start_loaders)),
    Patch(seams.EVALUATION_LOOP, _in_loops(LoopDriver.run_evaluation)),
    # The loaders
    *(Patch(seam, during_fit(_set_up_data)) for seam in seams.SET_UP_DATA),
    Patch(seams.ITERATE, during_fit(_iterate)),
    Patch(seams.LOADER_STATES, during_fit(_ask_for_states)),
    Patch(torch_seams.BUILD_ITERATOR, during_fit(_build_iterator)),
    Patch(torch_seams.RESET_ITERATOR, during_fit(_reset_iterator)),
    Patch(torch_seams.START_PROCESS, during_fit(_start_process)),
    *map(Patch, seams.CALLED_BY_RESUME + torch_seams.CALLED_BY_RESUME),
)
