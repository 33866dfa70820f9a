"""The SLURM job that this process is part of, and how it is put back into the queue."""

import itertools
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsspec.core import url_to_fs

from ..base.console import announce
from .header import Job


def current_job() -> Job | None:
    array_job = os.environ.get("SLURM_ARRAY_JOB_ID")
    name = f"{array_job}_{array_task()}" if array_job else os.environ.get("SLURM_JOB_ID")
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # it requeues by itself, also inside a SLURM job
        name = f"submitit-{os.environ.get('SUBMITIT_LOCAL_JOB_ID')}"
    restarts = os.environ.get("SLURM_RESTART_COUNT", "")
    step = os.environ.get("SLURM_STEP_ID")
    return Job(name=name, step=step, restarts=int(restarts) if restarts.isdigit() else 0) if name else None


def array_task() -> str | None:
    return os.environ.get("SLURM_ARRAY_TASK_ID")


def submitit_signal() -> int | None:
    """The one whose handler requeues the job and exits, wherever the run is."""
    signum = getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}", None)
    handler = signal.getsignal(signum) if isinstance(signum, signal.Signals) else None
    return signum if getattr(handler, "__module__", "").startswith("submitit.") else None


@contextmanager
def reserved(path: str) -> Iterator[str]:
    """``hpc_ckpt_N.ckpt``, or a later number: an array's tasks get their signal together, and all see one free N."""
    directory, name = os.path.split(path)
    fs, root = url_to_fs(directory)
    for number in itertools.count(int(re.sub(r"\D", "", name))):
        path, claim = os.path.join(directory, f"hpc_ckpt_{number}.ckpt"), f"{root}/.hpc-{number}.reserved"
        fs.makedirs(root, exist_ok=True)
        try:
            fs.open(claim, "xb").close()
        except FileExistsError:
            continue
        except (OSError, ValueError, NotImplementedError):  # not every store can create exclusively
            pass
        try:
            fs.invalidate_cache(root)
            if not fs.exists(path):
                yield path
                return
        finally:
            with suppress(OSError):
                fs.rm_file(claim)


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
