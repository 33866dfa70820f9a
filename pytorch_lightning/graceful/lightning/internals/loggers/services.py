"""Continues the same run of MLflow or of Weights & Biases."""

import os
import posixpath
import sys
import warnings
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING

from ....base.log import note_swallowed
from ....storage.log_position import LogPosition
from .log import Log, subdirectories

if TYPE_CHECKING:
    from pytorch_lightning.loggers import MLFlowLogger, WandbLogger


class MlflowLog(Log):
    logger: "MLFlowLogger"

    def earlier_directories(self) -> list[str]:
        logger = self.logger
        is_named = logger._run_id and not logger._initialized  # or the script has merely started it
        experiment = None if is_named else logger._mlflow_client.get_experiment_by_name(logger._experiment_name)
        root = logger.save_dir or self.trainer.default_root_dir
        return subdirectories(posixpath.join(root, experiment.experiment_id)) if experiment else []

    def position(self) -> LogPosition | None:
        return LogPosition(version=str(self.logger._run_id)) if self.logger._run_id else None

    def adopt(self, position: LogPosition, directory: str) -> None:
        logger, run_id = self.logger, str(position["version"])
        if logger._run_id is not None or not self.is_writer:
            return
        run = logger._mlflow_client.get_run(run_id)
        if run.info.lifecycle_stage == "deleted":
            warnings.warn(f"The MLflow run {run_id} was deleted. Logging goes on in a new run.", stacklevel=1)
        else:
            logger._mlflow_client.update_run(run_id, status="RUNNING")
            logger._run_id = run_id
            vars(logger)["log_hyperparams"] = partial(_log_new_parameters, logger, set(run.data.params))


def _log_new_parameters(logger: "MLFlowLogger", known: set[str], params: dict[str, object] | Namespace) -> None:
    """MLflow refuses another value for a parameter, be it only the address in an object's ``repr``."""
    from lightning_fabric.utilities.logger import _convert_params, _flatten_dict

    flat = _flatten_dict(_convert_params(params))
    type(logger).log_hyperparams(logger, {key: value for key, value in flat.items() if key not in known})


class WandbLog(Log):
    logger: "WandbLogger"

    def earlier_directories(self) -> list[str]:
        root = posixpath.join(self.logger.save_dir or self.trainer.default_root_dir, str(self.logger.name))
        return subdirectories(root) if self._is_unnamed() else []

    def position(self) -> LogPosition | None:
        return LogPosition(version=str(self.logger._experiment.id)) if self.logger._experiment else None

    def adopt(self, position: LogPosition, directory: str) -> None:
        if not self._is_unnamed():
            return
        started = self.logger._experiment or getattr(sys.modules.get("wandb"), "run", None)
        # Under ddp_spawn, the launcher has started one by pickling the logger.
        started_id = self.logger._id if started is None else started.id
        if started_id is None:
            self._reopen(str(position["version"]))
        elif started_id != position["version"]:
            warnings.warn(
                f"The W&B run {position['version']} is not continued, because the script or ddp_spawn has started"
                " another. To continue a run, give it a fixed id.",
                stacklevel=1,
            )

    def _reopen(self, run_id: str) -> None:
        """W&B refuses the id of a deleted run, with an error or a timeout that depends on its version."""
        logger = self.logger
        logger._id = logger._wandb_init["id"] = run_id
        if not self.is_writer:
            return
        try:
            _ = logger.experiment
        except Exception as error:
            note_swallowed(error, f"reopen the W&B run {run_id}")
            logger._id = logger._wandb_init["id"] = None
            warnings.warn(
                f"The W&B run {run_id} could not be continued, as happens when it was deleted ({error})."
                " Logging goes on in a new run.",
                stacklevel=1,
            )

    def _is_unnamed(self) -> bool:
        options = self.logger._wandb_init
        is_named = any(options.get(name) for name in ("id", "resume_from", "fork_from")) or os.getenv("WANDB_RUN_ID")
        return not is_named and options.get("resume") in ("allow", "auto", True)
