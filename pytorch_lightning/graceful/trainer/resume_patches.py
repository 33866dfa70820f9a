"""The patches of the layer "exact resume"."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ..checkpoints.keeper import ORDINAL
from ..snapshot.worker_states import worker_states_of
from ..stopping.report import last_report
from ..stopping.run import Keeper, Run, current_run
from ..torch_internals.loader_iterators import LoaderIterator
from ..torch_internals.workers import is_loader_worker
from .loggers import LOGGER_PATCHES
from .patch import EPOCH, EVALUATION, FIT, Patch
from .resume_steering import Steering

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import ModelCheckpoint
    from pytorch_lightning.loops.fetchers import _DataFetcher
    from pytorch_lightning.loops.training_epoch_loop import _TrainingEpochLoop
    from pytorch_lightning.utilities.combined_loader import CombinedLoader

P = ParamSpec("P")
R = TypeVar("R")
_ended_fits = [0]
_steerings: list[Steering] = []


def make_keeper(run: Run) -> Keeper:
    _steerings.append(Steering(run))
    return _steerings[-1]


def _steering() -> Steering | None:
    run = current_run()
    return run.keeper if run is not None and isinstance(run.keeper, Steering) else None


def _steered(
    wrapper: Callable[Concatenate[Steering, Callable[[], R], P], R],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A ``wrap`` that calls ``wrapper(steering, proceed, *args)``, where ``proceed()`` makes the original call."""

    def wrap(original: Callable[P, R]) -> Callable[P, R]:
        def replacement(*args: P.args, **kwargs: P.kwargs) -> R:
            if (steering := _steering()) is None:
                return original(*args, **kwargs)
            return wrapper(steering, lambda: original(*args, **kwargs), *args, **kwargs)

        return replacement

    return wrap


def _counting_fits(original: Callable[Concatenate["Trainer", P], R]) -> Callable[Concatenate["Trainer", P], R]:
    """Outside the run, since spawned ranks do not know what their launcher has done before."""

    def call(trainer: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> R:
        is_fit, known = trainer.state.fn == "fit", len(_steerings)
        setattr(trainer, ORDINAL, _ended_fits[0])
        try:
            return original(trainer, *args, **kwargs)
        finally:
            while len(_steerings) > known:
                _steerings.pop().keeper.let_go()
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
        if (steering := _steering()) is None:
            return original(connector, checkpoint_path, *args, **kwargs)
        return steering.resume_start(checkpoint_path, lambda path: original(connector, path, *args, **kwargs))

    return resume_start


def _sanity_check(steering: Steering, proceed: Callable[[], None], trainer: "Trainer") -> None:
    with steering.sanity_check():
        proceed()


def _set_up_data(steering: Steering, proceed: Callable[[], None], loop: object) -> None:
    return steering.data.set_up(loop, proceed) if steering.follows else proceed()


def _start_loaders(steering: Steering, proceed: Callable[[], None], loop: object, data_fetcher: "_DataFetcher") -> None:
    steering.start_loaders(data_fetcher, proceed)


def _advance(
    original: "Callable[[_TrainingEpochLoop, _DataFetcher], None]",
) -> "Callable[[_TrainingEpochLoop, _DataFetcher], None]":
    """Every training step pays for this one, so it does without the general wrapper."""

    def advance(loop: "_TrainingEpochLoop", data_fetcher: "_DataFetcher") -> None:
        run = current_run()
        if run is None or not isinstance(steering := run.keeper, Steering):
            return original(loop, data_fetcher)
        if steering.watches_batches:
            steering.before_batch(loop)
        original(loop, data_fetcher)
        if loop.trainer.should_stop:
            steering.after_batch()
        return None

    return advance


def _iterate(steering: Steering, proceed: Callable[[], object], combined: "CombinedLoader") -> object:
    return steering.data.iterate(combined, proceed) if steering.follows else proceed()


def _ask_for_states(steering: Steering, proceed: Callable[[], object], combined: "CombinedLoader") -> object:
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
    with steering.saving_by(checkpointer):
        proceed()


def _trainer_saves(
    steering: Steering, proceed: Callable[[], None], /, trainer: "Trainer", filepath: object, *_: object, **__: object
) -> None:
    if trainer is not steering.keeper.run.trainer:
        return proceed()
    with steering.saving_to(filepath):
        return proceed()


def _dump(
    steering: Steering, proceed: Callable[[], dict[str, object]], connector: object, weights_only: bool | None = None
) -> dict[str, object]:
    return steering.dump_checkpoint(bool(weights_only), proceed)


def _just(method: Callable[[Steering, Callable[[], R]], R]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    return _steered(lambda steering, proceed, *_, **__: method(steering, proceed))


_TRAINER = ".trainer.trainer:Trainer"
_CONNECTOR = ".trainer.connectors.checkpoint_connector:_CheckpointConnector"
_CHECKPOINTER = ".callbacks:ModelCheckpoint"
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"

PATCHES = (
    # Loading
    Patch(".trainer.call:_call_and_handle_interrupt", "trainer", _counting_fits),
    Patch(f"{_CONNECTOR}._parse_ckpt_path", "self state_fn ckpt_path", _steered(_parse_ckpt_path)),
    Patch(f"{_TRAINER}._Trainer__setup_profiler", "self", _steered(_decide)),
    Patch(f"{_CONNECTOR}.resume_start", "self checkpoint_path", _resume_start),
    # The loops
    Patch(f"{_TRAINER}._run_sanity_check", "self", _steered(_sanity_check)),
    Patch(f"{FIT}.run", "self", _just(Steering.run_fit_loop)),
    Patch(f"{FIT}.done", "self", _just(Steering.is_fit_done)),
    Patch(f"{FIT}.on_run_start", "self", _just(Steering.start_training)),
    Patch(f"{FIT}.on_advance_start", "self", _just(Steering.start_epoch)),
    Patch(f"{FIT}.on_advance_end", "self", _just(Steering.end_epoch)),
    Patch(f"{EPOCH}.on_run_start", "self data_fetcher", _steered(_start_loaders)),
    Patch(f"{EPOCH}.advance", "self data_fetcher", _advance),
    Patch(f"{EVALUATION}.run", "self", _just(Steering.run_evaluation)),
    # The loaders
    Patch(f"{FIT}.setup_data", "self", _steered(_set_up_data)),
    Patch(f"{EVALUATION}.setup_data", "self", _steered(_set_up_data)),
    Patch(".utilities.combined_loader:CombinedLoader.__iter__", "self", _steered(_iterate)),
    Patch(".utilities.combined_loader:CombinedLoader._state_dicts", "self", _steered(_ask_for_states)),
    Patch(f"{_ITERATOR}.__init__", "self loader", _steered(_build_iterator)),
    Patch(f"{_ITERATOR}._reset", "self loader first_iter", _steered(_reset_iterator)),
    Patch("multiprocessing.process:BaseProcess.start", "self", _steered(_start_process)),
    # Saving
    Patch(f"{_CHECKPOINTER}._save_checkpoint", "self", _steered(_checkpointer_saves)),
    Patch(f"{_CHECKPOINTER}._should_remove_checkpoint", "self", _just(Steering.may_remove)),
    Patch(f"{_TRAINER}.save_checkpoint", "self filepath", _steered(_trainer_saves)),
    Patch(f"{_CONNECTOR}.dump_checkpoint", "self weights_only", _steered(_dump)),
    *LOGGER_PATCHES,
    # Called, and not patched
    Patch(f"{_CONNECTOR}.hpc_save_path", "folderpath"),
    Patch(f"{EPOCH}.on_advance_end", "self data_fetcher"),
    Patch(f"{EVALUATION}._on_evaluation_end", "self"),
    Patch(f"{_CHECKPOINTER}._save_last_checkpoint", "self trainer monitor_candidates"),
    Patch(f"{_CHECKPOINTER}._ModelCheckpoint__resolve_ckpt_dir", "self trainer"),
    Patch(".trainer.connectors.logger_connector.result:_ResultMetric", "metadata is_tensor"),
    Patch("fabric.utilities.data:_set_sampler_epoch", "dataloader epoch"),
    Patch(f"{_ITERATOR}._next_index", "self"),
    Patch("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._get_data", "self"),
)
