"""Runs the trial once for each version of Lightning's loops, and remembers how it went."""

import hashlib
import inspect
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from ...base.console import announce
from ...base.log import debug, swallowing
from ...lightning.internals.namespace import Namespace

EXACT, NOT_EXACT = 0, 3
TRIAL_SECONDS = 300
_JUDGED_SOURCES = ("loops/**/*.py", "trainer/**/*.py", "utilities/combined_loader.py", "callbacks/model_checkpoint.py")
# The trial is a job of its own: no rank of the user's, and without their settings.
_DROPPED_VARIABLES = ("PL_", "SLURM_", "SUBMITIT_", "TORCHELASTIC_", "RANK", "LOCAL_RANK", "JSM_", "WORLD_SIZE")


def resumes_exactly(lightning: Namespace) -> bool:
    """Of processes that ask at the same time, one runs the trial and the others wait for it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lightning_graceful")
    digest = _digest(lightning)
    verdicts = {EXACT: cache / f"{digest}.exact", NOT_EXACT: cache / f"{digest}.not-exact"}
    with ExitStack() as held:
        with swallowing("wait for another process's trial of this Lightning"):
            cache.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache / f"{digest}.lock", timeout=2 * TRIAL_SECONDS))
        for status, file in verdicts.items():
            if os.path.exists(file):
                return status == EXACT
        if (status := _run_trial(lightning)) in verdicts:  # a trial that was killed says nothing
            with swallowing("remember the trial of this Lightning"):
                verdicts[status].touch()
    return status == EXACT


def _digest(lightning: Namespace) -> str:
    digest = hashlib.sha256(version("lightning-graceful").encode())
    root = Path(inspect.getfile(lightning.pl)).parent
    for source in sorted(path for pattern in _JUDGED_SOURCES for path in root.glob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _run_trial(lightning: Namespace) -> int:
    announce(f"lightning-graceful is trying a stop and a resume on {lightning.name} {lightning.version}, once…")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED_VARIABLES)}
    environment.update(PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)), CUDA_VISIBLE_DEVICES="")
    trial = subprocess.run(
        [sys.executable, "-m", f"{__package__}.trial", lightning.name, lightning.fabric_name],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=environment,
        start_new_session=True,  # so that no signal to the user's job decides the verdict
        timeout=TRIAL_SECONDS,
        check=False,
    )
    debug(f"The trial of this Lightning ended with {trial.returncode}: {trial.stderr[-4000:].decode(errors='replace')}")
    return trial.returncode
