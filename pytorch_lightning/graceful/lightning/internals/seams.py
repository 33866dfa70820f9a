"""Each function of Lightning that a layer patches, and those that it only calls. They are checked before it applies."""

from ...base.seam import Seam

_CALL = ".trainer.call"
_TRAINER = ".trainer.trainer:Trainer"
_FIT = ".loops.fit_loop:_FitLoop"
_EPOCH = ".loops.training_epoch_loop:_TrainingEpochLoop"
_EVALUATION = ".loops.evaluation_loop:_EvaluationLoop"
_PREDICTION = ".loops.prediction_loop:_PredictionLoop"
_COMBINED = ".utilities.combined_loader:CombinedLoader"
_SIGNALS = ".trainer.connectors.signal_connector:_SignalConnector"
_CHECKPOINTS = ".trainer.connectors.checkpoint_connector:_CheckpointConnector"
_CHECKPOINTER = ".callbacks:ModelCheckpoint"
_LAUNCHERS = ".strategies.launchers"
_HOOK = "self trainer pl_module"

# A call, in the order in which it gets to them
PUBLIC_CALLS = [Seam(f"{_TRAINER}.{name}") for name in ("fit", "validate", "test", "predict")]
CALL = Seam(f"{_CALL}:_call_and_handle_interrupt", "trainer trainer_fn")
OBSERVE_RANKS = Seam(f"{_LAUNCHERS}.subprocess_script:_launch_process_observer", "child_processes")
PARSE_CKPT_PATH = Seam(f"{_CHECKPOINTS}._parse_ckpt_path", "self state_fn ckpt_path")
FIRST_USE_OF_LOGGERS = Seam(f"{_TRAINER}._Trainer__setup_profiler", "self")
PREPARE_DATA = Seam(".trainer.connectors.data_connector:_DataConnector.prepare_data", "self")
LOAD_CHECKPOINT = Seam(f"{_CHECKPOINTS}.resume_start", "self checkpoint_path")
RESTORE_MODULES = Seam(f"{_CHECKPOINTS}._restore_modules_and_callbacks", "self")
RESTORE_TRAINING = Seam(f"{_CHECKPOINTS}.restore_training_state", "self")
REGISTER_HANDLERS = Seam(f"{_SIGNALS}.register_signal_handlers", "self .received_sigterm")
SANITY_CHECK = Seam(f"{_TRAINER}._run_sanity_check", "self")
TEAR_DOWN = Seam(f"{_TRAINER}._teardown", "self ._signal_connector")
TEARDOWN_HOOKS = Seam(f"{_CALL}:_call_teardown_hook", "trainer")

# The loops
FIT_LOOP = Seam(f"{_FIT}.run", "self")
IS_FIT_DONE = Seam(f"{_FIT}.done", "self")
START_TRAINING = Seam(f"{_FIT}.on_run_start", "self")
START_EPOCH = Seam(f"{_FIT}.on_advance_start", "self")
START_LOADERS = Seam(f"{_EPOCH}.on_run_start", "self data_fetcher")
IS_EPOCH_DONE = Seam(f"{_EPOCH}.done", "self")
TRAIN_BATCH = Seam(f"{_EPOCH}.advance", "self data_fetcher .batch_progress")
BROADCAST_SIGTERM = Seam(f"{_EPOCH}._broadcast_sigterm_tensor", "self", is_optional=True)
AFTER_BATCH = Seam(f"{_EPOCH}.on_advance_end", "self")
END_EPOCH = Seam(f"{_FIT}.on_advance_end", "self")
END_TRAINING = Seam(f"{_FIT}.on_run_end", "self")
EVALUATION_LOOP = Seam(f"{_EVALUATION}.run", "self")
EVALUATE_BATCH = Seam(f"{_EVALUATION}._evaluation_step", "self batch .batch_progress")
END_EVALUATION = Seam(f"{_EVALUATION}.on_run_end", "self")
PREDICTION_LOOP = Seam(f"{_PREDICTION}.run", "self")
PREDICT_BATCH = Seam(f"{_PREDICTION}._predict_step", "self batch .batch_progress")
END_PREDICTION = Seam(f"{_PREDICTION}.on_run_end", "self")

# The loaders
SET_UP_DATA = [Seam(f"{loop}.setup_data", "self") for loop in (_FIT, _EVALUATION)]
ITERATE = Seam(f"{_COMBINED}.__iter__", "self")
FETCH = Seam(f"{_COMBINED}.__next__", "self")
LOADER_STATES = Seam(f"{_COMBINED}._state_dicts", "self")

# Saving
CHECKPOINTER_SAVES = Seam(f"{_CHECKPOINTER}._save_checkpoint", "self")
MAY_REMOVE = Seam(f"{_CHECKPOINTER}._should_remove_checkpoint", "self trainer previous")
TRAINER_SAVES = Seam(f"{_TRAINER}.save_checkpoint", "self")
DUMP = Seam(f"{_CHECKPOINTS}.dump_checkpoint", "self weights_only")
WRITE_FILE = Seam("fabric.plugins.io.torch_io:_atomic_save", "checkpoint filepath")
WRITE_DIRECTORY = [
    Seam(f".strategies:{name}.save_checkpoint", "self checkpoint filepath")
    for name in ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
]

# Callbacks and loggers
ENDS_THAT_ASSUME_SUCCESS = [
    Seam(f".callbacks:{name}.on_train_end", _HOOK, is_optional=True)
    for name in ("ModelCheckpoint", "StochasticWeightAveraging", "ModelPruning", "WeightAveraging")
]
SWAP_WEIGHTS = Seam(".callbacks:WeightAveraging._swap_models", "self pl_module", is_optional=True)
SAVE_ON_EXCEPTION = Seam(".callbacks:OnExceptionCheckpoint.on_exception", "self trainer", is_optional=True)
SEARCHES = [
    Seam(f".callbacks:{name}", _HOOK, is_optional=True)
    for name in ("LearningRateFinder.lr_find", "BatchSizeFinder.scale_batch_size")
]
NEXT_VERSION = [
    Seam(f".loggers:{name}._get_next_version", "self", is_optional=True) for name in ("CSVLogger", "TensorBoardLogger")
]
ADD_COLUMNS = Seam(
    "fabric.loggers.csv_logs:_ExperimentWriter._rewrite_with_new_header", "self fieldnames", is_optional=True
)

CALLED_BY_TEARDOWN = [
    Seam(f"{_CALL}:_call_lightning_module_hook", "trainer hook_name ._current_fx_name .profile"),
    Seam(f"{_CALL}:_call_lightning_datamodule_hook", "trainer hook_name"),
    Seam(f"{_CALL}:_call_strategy_hook", "trainer hook_name"),
    Seam(".utilities.exceptions:_TunerExitException"),
    Seam(".utilities.exceptions:SIGTERMException"),
    Seam(f"{_LAUNCHERS}:_SubprocessScriptLauncher"),
    Seam(f"{_LAUNCHERS}:_MultiProcessingLauncher"),
]
CALLED_BY_STOPS = [Seam(f"{_EPOCH}._should_accumulate", "self"), Seam(".loops.fetchers:_DataLoaderIterDataFetcher")]
CALLED_BY_RANKS = [Seam(f"{_LAUNCHERS}:_MultiProcessingLauncher.launch", "self function ._already_fit ._start_method")]
CALLED_BY_CONTINUING = [
    Seam(f"{_CHECKPOINTS}.hpc_save_path", "folderpath"),
    Seam(TRAINER_SAVES.target, "self filepath"),
    Seam(f"{_CHECKPOINTER}._save_last_checkpoint", "self trainer monitor_candidates"),
    Seam(f"{_CHECKPOINTER}._ModelCheckpoint__resolve_ckpt_dir", "self trainer"),
]
CALLED_BY_RESUME = [
    Seam(AFTER_BATCH.target, "self data_fetcher"),
    Seam(f"{_EVALUATION}._on_evaluation_end", "self"),
    Seam(".trainer.connectors.logger_connector.result:_ResultMetric", "metadata is_tensor"),
    Seam("fabric.utilities.data:_set_sampler_epoch", "dataloader epoch"),
]
