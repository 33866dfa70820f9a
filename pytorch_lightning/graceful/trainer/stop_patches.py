"""Every place where this package reaches into Lightning or torch."""

from collections.abc import Callable
from typing import Any

from ..ranks.run import RankRun
from ..stopping.run import Run
from . import callbacks, loops, tuner
from .patch import Patch, during_run


def _on_ranks(method: Callable[..., Any]) -> Any:
    def wrapper(run: Run, original: Any, *args: Any) -> Any:
        return method(run, original, *args) if isinstance(run, RankRun) else original(*args)

    return during_run(wrapper)


def _start_process(run: Run, original: Any, process: Any) -> None:
    run.start_process(original, process)


def _watch_iterator(
    run: Run, original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    original(iterator, loader, *args, **kwargs)
    run.workers.watch(iterator, loader)


_FIT = ".loops.fit_loop:_FitLoop"
_EPOCH = ".loops.training_epoch_loop:_TrainingEpochLoop"
_EVALUATION = ".loops.evaluation_loop:_EvaluationLoop"
_PREDICTION = ".loops.prediction_loop:_PredictionLoop"
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_HOOK = "self trainer pl_module"

# These three are replaced in ways of their own, which `apply` names.
ENTRY = Patch(".trainer.call:_call_and_handle_interrupt", "trainer trainer_fn")
TRAINING_BATCH = Patch(f"{_EPOCH}.advance", "self data_fetcher")
SAVE = Patch("fabric.plugins.io.torch_io:_atomic_save", "checkpoint filepath")

LIGHTNING_SEAMS = (
    # Signals and safe points
    Patch(
        ".trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers",
        "self",
        during_run(loops.enter_loops),
    ),
    Patch(f"{_FIT}.run", "self", during_run(loops.run_fit_loop)),
    Patch(f"{_FIT}.on_advance_start", "self", during_run(loops.start_epoch)),
    Patch(f"{_EVALUATION}.run", "self", during_run(loops.run_evaluation)),
    Patch(f"{_EVALUATION}._evaluation_step", "self batch", during_run(loops.evaluate_batch)),
    Patch(f"{_PREDICTION}.run", "self", during_run(loops.run_evaluation)),
    Patch(f"{_PREDICTION}._predict_step", "self batch", during_run(loops.evaluate_batch)),
    # Shutdown
    Patch(".trainer.trainer:Trainer._teardown", "self", during_run(loops.tear_down)),
    Patch(".trainer.call:_call_teardown_hook", "trainer", during_run(loops.call_teardown_hooks)),
    Patch(".callbacks:ModelCheckpoint.on_train_end", _HOOK, during_run(callbacks.only_after_success), is_optional=True),
    Patch(".callbacks:StochasticWeightAveraging.on_train_end", _HOOK, during_run(callbacks.only_after_success)),
    Patch(".callbacks:ModelPruning.on_train_end", _HOOK, during_run(callbacks.only_after_success)),
    Patch(".callbacks:WeightAveraging.on_train_end", _HOOK, during_run(callbacks.only_after_success), is_optional=True),
    Patch(
        ".callbacks:WeightAveraging._swap_models",
        "self pl_module",
        during_run(callbacks.swap_averaged_weights),
        is_optional=True,
    ),
    Patch(".callbacks:OnExceptionCheckpoint.on_exception", "self trainer", during_run(callbacks.save_on_exception)),
    Patch(".callbacks:LearningRateFinder.lr_find", _HOOK, during_run(tuner.search)),
    Patch(".callbacks:BatchSizeFinder.scale_batch_size", _HOOK, during_run(tuner.search)),
    # Ranks
    Patch(".trainer.connectors.data_connector:_DataConnector.prepare_data", "self", _on_ranks(RankRun.connect)),
    Patch(
        ".strategies.launchers.subprocess_script:_launch_process_observer",
        "child_processes",
        _on_ranks(RankRun.observe_children),
    ),
    Patch(f"{_EPOCH}._broadcast_sigterm_tensor", "self", during_run(loops.skip), is_optional=True),
    Patch(f"{_EVALUATION}.on_run_end", "self", _on_ranks(RankRun.end_evaluation)),
    Patch(f"{_PREDICTION}.on_run_end", "self", _on_ranks(RankRun.end_evaluation)),
)

# Both of Lightning's namespaces share these, so they are patched once.
SHARED_SEAMS = (
    Patch(
        "multiprocessing.process:BaseProcess.start",
        "self",
        during_run(_start_process),
    ),
    Patch(f"{_ITERATOR}.__init__", "self loader", during_run(_watch_iterator)),
    Patch(f"{_ITERATOR}._reset", "self loader first_iter", during_run(_watch_iterator)),
)

# Private code that is called but not patched.
USED = (
    Patch(".trainer.call:_call_lightning_module_hook", "trainer hook_name"),
    Patch(".trainer.call:_call_lightning_datamodule_hook", "trainer hook_name"),
    Patch(".trainer.call:_call_strategy_hook", "trainer hook_name"),
    Patch("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_get_data", "self timeout"),
    Patch("torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler", ""),
    Patch(
        "torch.utils.data._utils.worker:_worker_loop",
        "_ _ _ _ _ _ _ _ _ init_fn",
    ),
)
