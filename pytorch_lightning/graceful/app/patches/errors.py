"""The layer "saves at errors": the places in Lightning's loops to which an error can be taken back.

Every step pays for most of these, so they do without the general wrappers.
"""

from typing import TYPE_CHECKING

from ...lightning.internals import control_seams, seams
from ...lightning.saving.undo_points import END_HOOKS, UndoPoints
from ...state.component import Place
from ..patch import Method, Patch
from .resume import current_fit

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_BATCH_END = "on_train_batch_end"


def _points() -> UndoPoints | None:
    """None in a run that takes none. The Tuner's loops train a model that is not the run's."""
    if (fit := current_fit()) is None or not (points := fit.errors.points).is_active:
        return None
    if fit.run.safe_points.is_tuning:
        points.drop()
        return None
    return points


def _start_epoch(original: Method) -> Method:
    def start_epoch(loop: object) -> None:
        if (fit := current_fit()) is None or not (fit.stops.will_save and fit.loops.is_training_for_real):
            original(loop)
            return
        fit.errors.points.begin_epoch()
        original(loop)
        fit.errors.points.drop()

    return start_epoch


def _under_bookmark(place: Place, original: Method, loop: object, *args: object) -> object:
    fit, points = current_fit(), _points()
    if fit is not None and points is not None and fit.run.safe_points.are_open:
        points.rely_on_bookmark(place)
    return original(loop, *args)


def _start_loaders(original: Method) -> Method:
    return lambda loop, data_fetcher: _under_bookmark("loaders", original, loop, data_fetcher)


def _run_evaluation(original: Method) -> Method:
    return lambda loop: _under_bookmark("validation", original, loop)


def _end_training(original: Method) -> Method:
    def end_training(loop: object) -> None:
        if (points := _points()) is not None:
            points.end_training()
        original(loop)

    return end_training


def _train_batch(original: Method) -> Method:
    def advance(loop: object, data_fetcher: object) -> None:
        if (points := _points()) is not None:
            points.before_fetch()
        original(loop, data_fetcher)

    return advance


def _fetch(original: Method) -> Method:
    def fetch(fetcher: object) -> object:
        batch = original(fetcher)
        if (points := _points()) is not None:
            points.after_fetch(fetcher)
        return batch

    return fetch


def _closure(original: Method) -> Method:
    def closure(*args: object, **kwargs: object) -> object:
        loss = original(*args, **kwargs)
        if (points := _points()) is not None:
            points.after_closure()
        return loss

    return closure


def _after_closure(original: Method) -> Method:
    def after_closure(*args: object, **kwargs: object) -> None:
        if (points := _points()) is not None:
            points.before_optimizer_hooks()
        original(*args, **kwargs)
        if points is not None:
            points.begin_changing_weights()

    return after_closure


def _callback_hooks(original: Method) -> Method:
    def call(trainer: "Trainer", hook_name: str, *args: object, **kwargs: object) -> object:
        if hook_name not in END_HOOKS or (points := _points()) is None:
            return original(trainer, hook_name, *args, **kwargs)
        if hook_name == _BATCH_END and points.are_callbacks_idle_after_batch():
            return points.call_idle_callbacks(lambda: original(trainer, hook_name, *args, **kwargs), args)
        receivers = points.callbacks_of_call(hook_name, are_monitoring=bool(kwargs.get("monitoring_callbacks")))
        return points.call_end_hook(hook_name, receivers, lambda: original(trainer, hook_name, *args, **kwargs), args)

    return call


def _module_hook(original: Method) -> Method:
    def call(trainer: "Trainer", hook_name: str, *args: object, **kwargs: object) -> object:
        if hook_name not in END_HOOKS or (points := _points()) is None:
            return original(trainer, hook_name, *args, **kwargs)
        if hook_name == _BATCH_END and points.is_module_idle_after_batch():
            return original(trainer, hook_name, *args, **kwargs)
        receivers: list[object] = [trainer.lightning_module]
        return points.call_end_hook(hook_name, receivers, lambda: original(trainer, hook_name, *args, **kwargs), args)

    return call


def _unless_half_a_step(original: Method) -> Method:
    def on_exception(*args: object, **kwargs: object) -> None:
        if (fit := current_fit()) is not None and fit.errors.points.has_half_a_step:
            fit.run.peers.release()  # a rank with whole weights would wait for this one
        else:
            original(*args, **kwargs)

    return on_exception


PATCHES = (
    Patch(seams.START_EPOCH, _start_epoch),
    Patch(seams.START_LOADERS, _start_loaders),
    Patch(seams.TRAIN_BATCH, _train_batch),
    Patch(seams.EVALUATION_LOOP, _run_evaluation),
    Patch(seams.END_TRAINING, _end_training),
    Patch(control_seams.FETCH_FOR_STEP, _fetch),
    Patch(control_seams.CLOSURE, _closure),
    Patch(control_seams.AFTER_CLOSURE, _after_closure),
    Patch(control_seams.CALLBACK_HOOKS, _callback_hooks),
    Patch(control_seams.MODULE_HOOK, _module_hook),
    Patch(control_seams.CHECKPOINTER_ON_EXCEPTION, _unless_half_a_step),
    Patch(seams.SAVE_ON_EXCEPTION, _unless_half_a_step),
)
