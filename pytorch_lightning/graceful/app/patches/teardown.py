"""The layer "guarded teardown": how far a call has got, and Lightning's callbacks that do harm at an abnormal end."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs

from ...base.log import swallowing
from ...base.process import blocked, is_main_thread
from ...base.report import last_report
from ...lightning.internals import seams
from ...lightning.run import Run
from ...lightning.tuner import search
from ...storage.background import wait_for_background_work
from ..patch import Method, Patch, during_run

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import OnExceptionCheckpoint, WeightAveraging


def _enter_loops(run: Run, register_handlers: Method, connector: object) -> None:
    """Lightning's handlers make way: one of them broadcasts, and one saves in mid-step."""
    listener = run.listener
    if not listener.signals:
        register_handlers(connector)
    elif run.outer is None:
        listener.take_handlers()  # `setup` may have installed a SIGTERM handler
        listener.remember_handlers()
        if run.keeper is None and is_main_thread():
            _register_all_but_sigterm(lambda: register_handlers(connector))  # nobody else would requeue a SLURM job
    run.host.note_entered_loops()
    run.request.begin_working()


def _register_all_but_sigterm(register: Callable[[], object]) -> None:
    with blocked([signal.SIGTERM]):
        before = signal.getsignal(signal.SIGTERM)
        register()
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def _run_fit_loop(run: Run, original: Method, loop: object) -> None:
    if last_report(run.trainer) is not None and run.trainer.ckpt_path is None and not run.safe_points.is_tuning:
        run.host.loops.forget_unfinished_epoch()
    try:
        original(loop)
    finally:
        wait_for_background_work()


def _dump_checkpoint(run: Run, original: Method, /, *args: object, **kwargs: object) -> object:
    """Every save starts here, and has to come after an autosave that is still being written."""
    wait_for_background_work()
    return original(*args, **kwargs)


def _start_training(run: Run, original: Method, loop: object) -> None:
    with run.hooks.starting_training():
        original(loop)


def _end_training(run: Run, original: Method, loop: object) -> None:
    with run.hooks.ending_training():
        original(loop)


def _run_evaluation(run: Run, original: Method, loop: object) -> object:
    if not run.safe_points.are_open:
        return original(loop)
    with swallowing("note what the evaluation changes"):
        run.leftovers.enter_evaluation(loop)
    results = original(loop)
    run.leftovers.leave_evaluation()
    return results


def _tear_down(run: Run, original: Method, trainer: object) -> None:
    original(trainer)
    run.host.note_torn_down()


def _call_teardown_hooks(run: Run, original: Method, trainer: object) -> None:
    with run.hooks.closing():
        original(trainer)


def _only_after_success(
    run: Run, original: Method, /, callback: object, trainer: "Trainer", *args: object, **kwargs: object
) -> None:
    if not trainer.interrupted:
        original(callback, trainer, *args, **kwargs)


def _swap_averaged_weights(run: Run, original: Method, callback: "WeightAveraging", module: object) -> None:
    with run.request.shielded():
        original(callback, module)
        if not run.request.is_ending:
            run.leftovers.note_swap(callback)


def _save_on_exception(
    run: Run, original: Method, /, callback: "OnExceptionCheckpoint", *args: object, **kwargs: object
) -> None:
    """A run that has not yet restored its state must not replace the file that it was to restore it from."""
    fs, path = url_to_fs(str(callback.ckpt_path))
    if run.host.has_entered_loops or not fs.exists(path):
        original(callback, *args, **kwargs)


PATCHES = (
    Patch(seams.REGISTER_HANDLERS, during_run(_enter_loops)),
    Patch(seams.FIT_LOOP, during_run(_run_fit_loop)),
    Patch(seams.DUMP, during_run(_dump_checkpoint)),
    Patch(seams.START_TRAINING, during_run(_start_training)),
    Patch(seams.END_TRAINING, during_run(_end_training)),
    Patch(seams.EVALUATION_LOOP, during_run(_run_evaluation)),
    Patch(seams.PREDICTION_LOOP, during_run(_run_evaluation)),
    Patch(seams.TEAR_DOWN, during_run(_tear_down)),
    Patch(seams.TEARDOWN_HOOKS, during_run(_call_teardown_hooks)),
    *(Patch(seam, during_run(_only_after_success)) for seam in seams.ENDS_THAT_ASSUME_SUCCESS),
    Patch(seams.SWAP_WEIGHTS, during_run(_swap_averaged_weights)),
    Patch(seams.SAVE_ON_EXCEPTION, during_run(_save_on_exception)),
    *(Patch(seam, during_run(search)) for seam in seams.SEARCHES),
    *map(Patch, seams.CALLED_BY_TEARDOWN),
)
