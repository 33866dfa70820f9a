"""The layer "guarded teardown": how far a call has got, and Lightning's callbacks that do harm at an abnormal end."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs

from ..stopping.process import blocked, is_main_thread
from ..stopping.report import last_report
from ..stopping.request import Phase
from ..stopping.run import Run
from .leftovers import forget_unfinished_epoch
from .patch import EVALUATION, FIT, PREDICTION, Original, Patch, during_run
from .tuner import search

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import OnExceptionCheckpoint, WeightAveraging
    from pytorch_lightning.loops.fit_loop import _FitLoop


def _enter_loops(run: Run, register_handlers: Original, connector: object) -> None:
    """Lightning's handlers make way: one of them broadcasts, and one saves in mid-step."""
    listener = run.listener
    if not listener.signals:
        register_handlers(connector)
    elif run.outer is None:
        listener.take_handlers()  # `setup` may have installed a SIGTERM handler
        listener.remember_handlers()
        if run.keeper is None and is_main_thread():
            _register_all_but_sigterm(lambda: register_handlers(connector))  # nobody else would requeue a SLURM job
    run.has_entered_loops = True
    run.request.enter(Phase.WORKING)


def _register_all_but_sigterm(register: Callable[[], object]) -> None:
    with blocked([signal.SIGTERM]):
        before = signal.getsignal(signal.SIGTERM)
        register()
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def _run_fit_loop(run: Run, original: Original, loop: "_FitLoop") -> None:
    if last_report(run.trainer) is not None and run.trainer.ckpt_path is None and not run.is_tuning:
        forget_unfinished_epoch(loop)
    original(loop)


def _start_training(run: Run, original: Original, loop: object) -> None:
    with run.hooks.starting_training():
        original(loop)


def _end_training(run: Run, original: Original, loop: object) -> None:
    with run.hooks.ending_training():
        original(loop)


def _run_evaluation(run: Run, original: Original, loop: object) -> object:
    if not run.is_between_hooks:
        return original(loop)
    with suppress(Exception):  # our notes are not worth a run
        run.leftovers.enter_evaluation(loop)
    results = original(loop)
    run.leftovers.leave_evaluation()
    return results


def _tear_down(run: Run, original: Original, trainer: object) -> None:
    original(trainer)
    run.host.is_torn_down = True


def _call_teardown_hooks(run: Run, original: Original, trainer: object) -> None:
    with run.hooks.closing():
        original(trainer)


def _only_after_success(
    run: Run, original: Original, /, callback: object, trainer: "Trainer", *args: object, **kwargs: object
) -> None:
    if not trainer.interrupted:
        original(callback, trainer, *args, **kwargs)


def _swap_averaged_weights(run: Run, original: Original, callback: "WeightAveraging", module: object) -> None:
    with run.request.during(Phase.SHIELDED):
        original(callback, module)
        if not run.request.is_ending:
            run.leftovers.note_swap(callback)


def _save_on_exception(
    run: Run, original: Original, /, callback: "OnExceptionCheckpoint", *args: object, **kwargs: object
) -> None:
    """A run that has not yet restored its state must not replace the file that it was to restore it from."""
    fs, path = url_to_fs(str(callback.ckpt_path))
    if run.has_entered_loops or not fs.exists(path):
        original(callback, *args, **kwargs)


_HOOK = "self trainer pl_module"
_SIGNALS = ".trainer.connectors.signal_connector:_SignalConnector"
_SUCCESS_ONLY = ("ModelCheckpoint", "StochasticWeightAveraging", "ModelPruning", "WeightAveraging")

PATCHES = (
    Patch(f"{_SIGNALS}.register_signal_handlers", "self .received_sigterm", during_run(_enter_loops)),
    Patch(f"{FIT}.run", "self", during_run(_run_fit_loop)),
    Patch(f"{FIT}.on_run_start", "self", during_run(_start_training)),
    Patch(f"{FIT}.on_run_end", "self", during_run(_end_training)),
    Patch(f"{EVALUATION}.run", "self", during_run(_run_evaluation)),
    Patch(f"{PREDICTION}.run", "self", during_run(_run_evaluation)),
    Patch(".trainer.trainer:Trainer._teardown", "self ._signal_connector", during_run(_tear_down)),
    Patch(".trainer.call:_call_teardown_hook", "trainer", during_run(_call_teardown_hooks)),
    *(Patch(f".callbacks:{name}.on_train_end", _HOOK, during_run(_only_after_success), True) for name in _SUCCESS_ONLY),
    Patch(".callbacks:WeightAveraging._swap_models", "self pl_module", during_run(_swap_averaged_weights), True),
    Patch(".callbacks:OnExceptionCheckpoint.on_exception", "self trainer", during_run(_save_on_exception), True),
    Patch(".callbacks:LearningRateFinder.lr_find", _HOOK, during_run(search), True),
    Patch(".callbacks:BatchSizeFinder.scale_batch_size", _HOOK, during_run(search), True),
    Patch(".trainer.call:_call_lightning_module_hook", "trainer hook_name ._current_fx_name .profile"),
    Patch(".trainer.call:_call_lightning_datamodule_hook", "trainer hook_name"),
    Patch(".trainer.call:_call_strategy_hook", "trainer hook_name"),
    Patch(".utilities.exceptions:_TunerExitException"),
    Patch(".utilities.exceptions:SIGTERMException"),
    Patch(".strategies.launchers:_SubprocessScriptLauncher"),
    Patch(".strategies.launchers:_MultiProcessingLauncher"),
)
