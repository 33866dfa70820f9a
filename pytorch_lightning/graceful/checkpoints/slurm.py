"""The SLURM job that this process is part of, and how it is put back into the queue."""

import os
import shlex
import signal
import subprocess
from typing import TypedDict

from ..stopping.console import announce


class Job(TypedDict):
    name: str
    step: str | None
    restarts: int


def current_job() -> Job | None:
    array_job = os.environ.get("SLURM_ARRAY_JOB_ID")
    name = f"{array_job}_{array_task()}" if array_job else os.environ.get("SLURM_JOB_ID")
    restarts = os.environ.get("SLURM_RESTART_COUNT", "")
    step = os.environ.get("SLURM_STEP_ID")
    return Job(name=name, step=step, restarts=int(restarts) if restarts.isdigit() else 0) if name else None


def array_task() -> str | None:
    return os.environ.get("SLURM_ARRAY_TASK_ID")


def requeue() -> None:
    job = current_job()
    assert job is not None
    command = shlex.join(["scontrol", "requeue", job["name"]])
    # Through a shell, as Lightning's fallback does.
    result = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    # SLURM answers with SIGTERM to all of the job's processes, which can reach scontrol before it has exited.
    if result.returncode not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        raise RuntimeError(f"`{command}` failed with status {result.returncode}: {result.stderr.strip()}")
    announce(f"Requeued SLURM job {job['name']}.")
