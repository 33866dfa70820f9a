"""The patches of the layer "exact resume"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ...base.report import last_report
from ...base.torch_internals import seams as torch_seams
from ...base.torch_internals.loader_iterators import LoaderIterator
from ...base.torch_internals.workers import is_loader_worker
from ...control.run import Run, current_run
from ...lightning.fit import Steering
from ...lightning.internals import seams
from ...lightning.internals.loggers.csv_log import add_columns
from ...lightning.internals.loggers.files import noting_choice
from ...lightning.internals.namespace import Namespace
from ...lightning.saving.keeper import ORDINAL
from ...state.data.worker_states import worker_states_of
from ..patch import Method, Patch, during_run

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import ModelCheckpoint

P = ParamSpec("P")
R = TypeVar("R")
_ended_fits = [0]
_steerings: dict[Run | None, Steering] = {}


@contextmanager
def steering_of(run: Run) -> Iterator[None]:
    steering = _steerings[run] = Steering(run, partial(_watch_batches, run.lightning))
    run.safe_points.keeper = steering.keeper
    try:
        yield
    finally:
        _steerings.pop(run).keeper.let_go()


def _steered(
    wrapper: Callable[Concatenate[Steering, Callable[[], R], P], R],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A ``wrap`` that calls ``wrapper(steering, proceed, *args)``, where ``proceed()`` makes the original call."""

    def wrap(original: Callable[P, R]) -> Callable[P, R]:
        def replacement(*args: P.args, **kwargs: P.kwargs) -> R:
            if (steering := _steerings.get(current_run())) is None:
                return original(*args, **kwargs)
            return wrapper(steering, lambda: original(*args, **kwargs), *args, **kwargs)

        return replacement

    return wrap


def _counting_fits(original: Callable[Concatenate["Trainer", P], R]) -> Callable[Concatenate["Trainer", P], R]:
    """Outside the run, since spawned ranks do not know what their launcher has done before."""

    def call(trainer: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> R:
        is_fit = trainer.state.fn == "fit"
        setattr(trainer, ORDINAL, _ended_fits[0])
        try:
            return original(trainer, *args, **kwargs)
        finally:
            # The fit that follows a stopped one is its next life.
            report = last_report(trainer)
            _ended_fits[0] += is_fit and (report is None or report.reason in ("finished", "failed"))

    return call


def _parse_ckpt_path(
    steering: Steering,
    proceed: Callable[[], object],
    /,
    connector: object,
    state_fn: object,
    ckpt_path: object,
    **_: object,
) -> object:
    return steering.parse_ckpt_path(ckpt_path, proceed)


def _decide(steering: Steering, proceed: Callable[[], None], trainer: "Trainer") -> None:
    steering.decide()
    proceed()


def _resume_start(
    original: Callable[Concatenate[object, object, P], None],
) -> Callable[..., None]:
    def resume_start(connector: object, checkpoint_path: object = None, *args: P.args, **kwargs: P.kwargs) -> None:
        if (steering := _steerings.get(current_run())) is None:
            return original(connector, checkpoint_path, *args, **kwargs)
        return steering.resume_start(checkpoint_path, lambda path: original(connector, path, *args, **kwargs))

    return resume_start


def _sanity_check(steering: Steering, proceed: Callable[[], None], trainer: "Trainer") -> None:
    with steering.sanity_check():
        proceed()


def _set_up_data(steering: Steering, proceed: Callable[[], None], loop: object) -> None:
    return steering.data.set_up(loop, proceed) if steering.follows else proceed()


def _train_batch(original: Method) -> Method:
    """Each step pays for this one, so it does without the general wrapper."""

    def advance(loop: object, data_fetcher: object) -> None:
        if (steering := _steerings.get(current_run())) is not None:
            steering.before_batch()
        original(loop, data_fetcher)
        if steering is not None:
            steering.after_batch()

    return advance


@cache
def _watch_batches(lightning: Namespace) -> None:
    seams.TRAIN_BATCH.patch(lightning.get, _train_batch)


def _iterate(steering: Steering, proceed: Callable[[], object], combined: object) -> object:
    return steering.iterate(combined, proceed)


def _ask_for_states(steering: Steering, proceed: Callable[[], object], combined: object) -> object:
    return steering.data.ask_for_states(proceed)


def _build_iterator(steering: Steering, proceed: Callable[[], None], iterator: LoaderIterator, loader: object) -> None:
    proceed()
    if (opening := steering.data.opening()) is not None and opening.loader is loader:
        opening.adopt(iterator)


def _reset_iterator(
    steering: Steering,
    proceed: Callable[[], None],
    iterator: LoaderIterator,
    loader: object,
    first_iter: bool = False,
) -> None:
    if not first_iter:
        for followed in steering.data.followed():
            followed.note_reset(iterator)
        if (workers := worker_states_of(iterator)) is not None:
            workers.passes += 1
    proceed()


def _start_process(steering: Steering, proceed: Callable[[], None], process: BaseProcess) -> None:
    opening = steering.data.opening()
    if opening is not None and is_loader_worker(process) and (workers := worker_states_of(opening.built)) is not None:
        workers.equip(process)
    proceed()


def _checkpointer_saves(
    steering: Steering, proceed: Callable[[], None], /, checkpointer: "ModelCheckpoint", *_: object, **__: object
) -> None:
    with steering.saves.saving_by(checkpointer):
        proceed()


def _trainer_saves(
    steering: Steering, proceed: Callable[[], None], /, trainer: "Trainer", filepath: object, *_: object, **__: object
) -> None:
    if trainer is not steering.trainer:
        return proceed()
    with steering.saves.saving_to(filepath):
        return proceed()


def _dump(
    steering: Steering, proceed: Callable[[], dict[str, object]], connector: object, weights_only: bool | None = None
) -> dict[str, object]:
    return steering.saves.dump_checkpoint(bool(weights_only), proceed)


def _just(method: Callable[[Steering, Callable[[], R]], R]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    return _steered(lambda steering, proceed, *_, **__: method(steering, proceed))


PATCHES = (
    # Loading
    Patch(seams.CALL, _counting_fits),
    Patch(seams.PARSE_CKPT_PATH, _steered(_parse_ckpt_path)),
    Patch(seams.FIRST_USE_OF_LOGGERS, _steered(_decide)),
    Patch(seams.LOAD_CHECKPOINT, _resume_start),
    # The loops
    Patch(seams.SANITY_CHECK, _steered(_sanity_check)),
    Patch(seams.FIT_LOOP, _just(Steering.run_fit_loop)),
    Patch(seams.IS_FIT_DONE, _just(Steering.is_fit_done)),
    Patch(seams.START_TRAINING, _just(Steering.start_training)),
    Patch(seams.START_EPOCH, _just(Steering.start_epoch)),
    Patch(seams.END_EPOCH, _just(Steering.end_epoch)),
    Patch(seams.START_LOADERS, _just(Steering.start_loaders)),
    Patch(seams.TRAIN_BATCH),  # until `_watch_batches`
    Patch(seams.EVALUATION_LOOP, _just(Steering.run_evaluation)),
    # The loaders
    *(Patch(seam, _steered(_set_up_data)) for seam in seams.SET_UP_DATA),
    Patch(seams.ITERATE, _steered(_iterate)),
    Patch(seams.LOADER_STATES, _steered(_ask_for_states)),
    Patch(torch_seams.BUILD_ITERATOR, _steered(_build_iterator)),
    Patch(torch_seams.RESET_ITERATOR, _steered(_reset_iterator)),
    Patch(torch_seams.START_PROCESS, _steered(_start_process)),
    # Saving
    Patch(seams.CHECKPOINTER_SAVES, _steered(_checkpointer_saves)),
    Patch(seams.MAY_REMOVE, _just(Steering.may_remove)),
    Patch(seams.TRAINER_SAVES, _steered(_trainer_saves)),
    Patch(seams.DUMP, _steered(_dump)),
    # The loggers
    *(Patch(seam, noting_choice) for seam in seams.NEXT_VERSION),
    Patch(seams.ADD_COLUMNS, during_run(lambda run, *args, **kwargs: add_columns(*args, **kwargs))),
    *map(Patch, seams.CALLED_BY_RESUME + torch_seams.CALLED_BY_RESUME),
)
