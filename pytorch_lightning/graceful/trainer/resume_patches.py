"""The patches of the layer "exact resume"."""

from collections.abc import Callable
from typing import Any

from ..resume.keeper import StopKeeper
from .patch import Patch, during_run


def _kept(method: Callable[..., Any]) -> Any:
    def wrapper(run: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if run.keeper is None else method(run.keeper, original, *args, **kwargs)

    return during_run(wrapper)


_FIT = ".loops.fit_loop:_FitLoop"
_EPOCH = ".loops.training_epoch_loop:_TrainingEpochLoop"
_CHECKPOINTS = ".trainer.connectors.checkpoint_connector:_CheckpointConnector"
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"

PATCHES = (
    Patch(f"{_FIT}.run", "self", _kept(StopKeeper.run_fit_loop)),
    Patch(f"{_FIT}.on_advance_start", "self", _kept(StopKeeper.start_epoch)),
    Patch(".loops.evaluation_loop:_EvaluationLoop.run", "self", _kept(StopKeeper.run_evaluation)),
    Patch(f"{_CHECKPOINTS}._parse_ckpt_path", "self state_fn ckpt_path", _kept(StopKeeper.parse_ckpt_path)),
    Patch(f"{_CHECKPOINTS}.resume_start", "self checkpoint_path", _kept(StopKeeper.resume_start)),
    Patch(f"{_FIT}.done", "self", _kept(StopKeeper.is_fit_done)),
    Patch(f"{_EPOCH}.on_run_start", "self data_fetcher", _kept(StopKeeper.start_loaders)),
    Patch(".utilities.combined_loader:CombinedLoader.__iter__", "self", _kept(StopKeeper.iterate)),
    Patch("multiprocessing.process:BaseProcess.start", "self", _kept(StopKeeper.start_process)),
    Patch(f"{_ITERATOR}.__init__", "self loader", _kept(StopKeeper.build_iterator)),
    Patch(f"{_ITERATOR}._reset", "self loader first_iter", _kept(StopKeeper.reset_iterator)),
    Patch(f"{_CHECKPOINTS}.dump_checkpoint", "self weights_only"),
    Patch(f"{_CHECKPOINTS}.hpc_save_path", "folderpath"),
    Patch(f"{_EPOCH}.on_advance_end", "self data_fetcher"),
    Patch(".callbacks:ModelCheckpoint._ModelCheckpoint__resolve_ckpt_dir", "self trainer"),
    Patch(".trainer.connectors.logger_connector.result:_ResultMetric", "metadata is_tensor"),
    Patch("fabric.utilities.data:_set_sampler_epoch", "dataloader epoch"),
    Patch(f"{_ITERATOR}._next_index", "self"),
)
