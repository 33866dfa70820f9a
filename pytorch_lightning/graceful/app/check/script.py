"""Finds the user's script from what they typed, and runs a life of it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from .life import VARIABLE, Life


class CannotCheck(Exception):
    """The script could not be tried. The message says why."""


def python_arguments(words: list[str]) -> list[str]:
    """Turns what the user typed into arguments for this interpreter. Another one would train for real."""
    if words and re.fullmatch(r"python[\d.]*(\.exe)?", Path(words[0]).name):
        words = words[1:]
    if words[:1] == ["-m"] and len(words) > 1:
        return words
    if not words or words[0].startswith("-"):
        raise CannotCheck("name a script, as in `check train.py --lr 0.1` or `check -m package.train`.")
    given = os.path.expanduser(words[0])
    script = given if os.path.exists(given) else shutil.which(given)
    if script is None:
        raise CannotCheck(f"there is no script {words[0]!r}.")
    if Path(script).name == "torchrun" or Path(script).suffix.lower() in (".ipynb", ".sh", ".sbatch", ".yaml", ".yml"):
        raise CannotCheck(f"{words[0]} is not a training script in Python. Name the file that calls `Trainer.fit`.")
    return [script, *words[1:]]


def live(arguments: list[str], life: Life, title: str) -> int:
    """Runs one life. Returns the exit status, once the process and all that it started are gone."""
    life.directory.mkdir(parents=True)
    print(title, flush=True)
    process = _start(arguments, life)
    try:
        with tqdm(unit=" batches", leave=False, disable=None) as bar:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                bar.update(len(life.steps(0)) - bar.n)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        process.wait()
    return process.returncode


def _start(arguments: list[str], life: Life) -> "subprocess.Popen[bytes]":
    site = life.directory / "site"
    site.mkdir()
    shutil.copy(Path(__file__).with_name("startup.py"), site / "sitecustomize.py")
    environment = os.environ | {
        VARIABLE: json.dumps(life),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONIOENCODING": "utf-8",
        "PL_GRACEFUL_STATE_DIR": str(life.state_dir),
        "PL_GRACEFUL_RESUME": "",
        # For scripts that start these themselves, without Lightning's logger.
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{life.directory / 'mlflow.db'}",
    }
    with life.output.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
