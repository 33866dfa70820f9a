"""Every place where this package reaches into Lightning or torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.run import Run
from ..ranks.run import RankRun
from ..resume.keeper import StopKeeper
from . import callbacks, loops, tuner


class Seam(NamedTuple):
    """During a run, ``target(*args)`` becomes ``wrapper(run, original, *args)``. Outside one it is untouched.

    ``parameters`` are the target's leading parameter names, checked before anything is patched. ``keeper`` wraps the
    result once more, and gets the run's ``StopKeeper``. ``is_optional`` marks what older Lightning does not have.
    """

    target: str
    parameters: str
    wrapper: Callable[..., Any] | None = None
    keeper: Callable[..., Any] | None = None
    is_optional: bool = False


def _on_ranks(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, original, *args: method(run, original, *args) if isinstance(run, RankRun) else original(*args)


def _watch_iterator(
    run: Run, original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    original(iterator, loader, *args, **kwargs)
    run.workers.watch(iterator, loader)


_FIT = ".loops.fit_loop:_FitLoop"
_EPOCH = ".loops.training_epoch_loop:_TrainingEpochLoop"
_EVALUATION = ".loops.evaluation_loop:_EvaluationLoop"
_PREDICTION = ".loops.prediction_loop:_PredictionLoop"
_CHECKPOINTS = ".trainer.connectors.checkpoint_connector:_CheckpointConnector"
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_HOOK = "self trainer pl_module"

# These four are replaced in ways of their own, which `apply` names.
ENTRY = Seam(".trainer.call:_call_and_handle_interrupt", "trainer trainer_fn")
FIT_LOOP_CALLS = Seam(".loops.fit_loop:call", "")
TRAINING_BATCH = Seam(f"{_EPOCH}.advance", "self data_fetcher")
SAVE = Seam("fabric.plugins.io.torch_io:_atomic_save", "checkpoint filepath")

LIGHTNING_SEAMS = (
    # Signals and safe points
    Seam(".trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers", "self", loops.enter_loops),
    Seam(f"{_FIT}.run", "self", loops.run_fit_loop, StopKeeper.run_fit_loop),
    Seam(f"{_FIT}.on_advance_start", "self", loops.start_epoch, StopKeeper.start_epoch),
    Seam(f"{_EVALUATION}.run", "self", loops.run_evaluation, StopKeeper.run_evaluation),
    Seam(f"{_EVALUATION}._evaluation_step", "self batch", loops.evaluate_batch),
    Seam(f"{_PREDICTION}.run", "self", loops.run_evaluation),
    Seam(f"{_PREDICTION}._predict_step", "self batch", loops.evaluate_batch),
    # Shutdown
    Seam(".trainer.trainer:Trainer._teardown", "self", loops.tear_down),
    Seam(".trainer.call:_call_teardown_hook", "trainer", loops.call_teardown_hooks),
    Seam(".callbacks:ModelCheckpoint.on_train_end", _HOOK, callbacks.only_after_success, is_optional=True),
    Seam(".callbacks:StochasticWeightAveraging.on_train_end", _HOOK, callbacks.only_after_success),
    Seam(".callbacks:ModelPruning.on_train_end", _HOOK, callbacks.only_after_success),
    Seam(".callbacks:WeightAveraging.on_train_end", _HOOK, callbacks.only_after_success, is_optional=True),
    Seam(
        ".callbacks:WeightAveraging._swap_models", "self pl_module", callbacks.swap_averaged_weights, is_optional=True
    ),
    Seam(".callbacks:OnExceptionCheckpoint.on_exception", "self trainer", callbacks.save_on_exception),
    Seam(".callbacks:LearningRateFinder.lr_find", _HOOK, tuner.search),
    Seam(".callbacks:BatchSizeFinder.scale_batch_size", _HOOK, tuner.search),
    # Resume
    Seam(f"{_CHECKPOINTS}._parse_ckpt_path", "self state_fn ckpt_path", keeper=StopKeeper.parse_ckpt_path),
    Seam(f"{_CHECKPOINTS}.resume_start", "self checkpoint_path", keeper=StopKeeper.resume_start),
    Seam(f"{_FIT}.done", "self", keeper=StopKeeper.is_fit_done),
    Seam(f"{_EPOCH}.on_run_start", "self data_fetcher", keeper=StopKeeper.start_loaders),
    Seam(".utilities.combined_loader:CombinedLoader.__iter__", "self", keeper=StopKeeper.iterate),
    # Ranks
    Seam(".trainer.connectors.data_connector:_DataConnector.prepare_data", "self", _on_ranks(RankRun.connect)),
    Seam(
        ".strategies.launchers.subprocess_script:_launch_process_observer",
        "child_processes",
        _on_ranks(RankRun.observe_children),
    ),
    Seam(f"{_EPOCH}._broadcast_sigterm_tensor", "self", loops.skip, is_optional=True),
    Seam(f"{_EVALUATION}.on_run_end", "self", _on_ranks(RankRun.end_evaluation)),
    Seam(f"{_PREDICTION}.on_run_end", "self", _on_ranks(RankRun.end_evaluation)),
)

# Both of Lightning's namespaces share these, so they are patched once.
SHARED_SEAMS = (
    Seam(
        "multiprocessing.process:BaseProcess.start",
        "self",
        lambda run, original, process: run.start_process(original, process),
        StopKeeper.start_process,
    ),
    Seam(f"{_ITERATOR}.__init__", "self loader", _watch_iterator, StopKeeper.build_iterator),
    Seam(f"{_ITERATOR}._reset", "self loader first_iter", _watch_iterator, StopKeeper.reset_iterator),
)

# Private code that is called but not patched.
USED = (
    Seam(".trainer.call:_call_lightning_module_hook", "trainer hook_name"),
    Seam(".trainer.call:_call_lightning_datamodule_hook", "trainer hook_name"),
    Seam(".trainer.call:_call_strategy_hook", "trainer hook_name"),
    Seam(f"{_CHECKPOINTS}.dump_checkpoint", "self weights_only"),
    Seam(f"{_CHECKPOINTS}.hpc_save_path", "folderpath"),
    Seam(f"{_EPOCH}.on_advance_end", "self data_fetcher"),
    Seam(".callbacks:ModelCheckpoint._ModelCheckpoint__resolve_ckpt_dir", "self trainer"),
    Seam(".trainer.connectors.logger_connector.result:_ResultMetric", "metadata is_tensor"),
    Seam("fabric.utilities.data:_set_sampler_epoch", "dataloader epoch"),
    Seam("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_get_data", "self timeout"),
    Seam(f"{_ITERATOR}._next_index", "self"),
    Seam("torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler", ""),
    Seam(
        "torch.utils.data._utils.worker:_worker_loop",
        "dataset_kind dataset index_queue data_queue done_event auto_collation collate_fn drop_last base_seed init_fn",
    ),
)
