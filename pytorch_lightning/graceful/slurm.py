"""SLURM's requeue signal: a stop that saves where the requeued job will look, and then requeues the job."""

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator
from typing import Any

from .resume.keeper import StopKeeper
from .stopping.console import announce
from .stopping.report import NamedStep
from .stopping.run import Run
from .trainer.namespace import Namespace


def requeue_signal(trainer: Any, lightning: Namespace) -> int | None:
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, lightning.get(".plugins.environments:SLURMEnvironment")) and environment.auto_requeue:
        return None if environment.requeue_signal is None else int(environment.requeue_signal)
    return None


class RequeueKeeper(StopKeeper):
    def __init__(self, run: Run, signum: int) -> None:
        super().__init__(run)
        self._signum = signum

    def follows(self) -> bool:
        return bool(self.trainer.state.fn == "fit")

    def saving_steps(self, error: BaseException) -> Iterator[NamedStep]:
        if self.run.request.signal != self._signum:
            yield from super().saving_steps(error)
            return
        if self.run.has_stopped_safely and self.has_progress:
            yield "save requeue checkpoint", self._save_for_requeue
            if self.checkpoint is None:
                return  # the job would come back only to repeat its work, again and again
        # Before the hooks, which may take longer than the job has left.
        if self.trainer.is_global_zero and isinstance(error, SystemExit) and error is self.run.request.raised:
            yield "requeue job", _requeue

    def _save_for_requeue(self) -> None:
        trainer = self.trainer
        path = trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)
        self.save(trainer.strategy.broadcast(path))
        announce(f"Saved {self.checkpoint}")


def _requeue() -> None:
    array_job = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array_job}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array_job else os.environ["SLURM_JOB_ID"]
    command = shlex.join(["scontrol", "requeue", job])
    # Through a shell, as Lightning's fallback does.
    result = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    # SLURM answers with SIGTERM to all of the job's processes, which can reach scontrol before it has exited.
    if result.returncode not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        raise RuntimeError(f"`{command}` failed with status {result.returncode}: {result.stderr.strip()}")
    announce(f"Requeued SLURM job {job}.")
