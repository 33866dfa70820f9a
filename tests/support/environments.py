"""A scratch Python environment that has everything of this one but lightning-graceful."""

import subprocess
import sys
import venv
from pathlib import Path

from .jobs import SCRIPTS, execute

FAULTS = ("step-error", "broken-hook", "fork-interrupt")


def make_environment(*left_out):
    """Links spare the test a second download of torch. Returns the environment's Python."""
    venv.create("environment", symlinks=True)
    (site,) = Path("environment").glob("lib/*/site-packages")
    for directory in [path for path in map(Path, sys.path) if path.name == "site-packages"]:
        for entry in directory.iterdir():
            is_ours = "lightning_graceful" in entry.name or entry.name == "__pycache__"
            if not is_ours and entry.name not in left_out and not (site / entry.name).exists():
                (site / entry.name).symlink_to(entry)
    return Path("environment/bin/python").absolute()


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_faults(python, package, *faults):
    job = execute([python, SCRIPTS / "faults.py", package, *faults])
    assert job.wait(100) == 0, job.output
    return job.output


def assert_all_end_well(output, interrupt="KeyboardInterrupt()"):
    assert "step-error: ValueError('original'), on_train_end 1x" in output, output
    assert "broken-hook: ValueError('original') + hook, on_train_end 1x" in output, output
    assert f"fork-interrupt: {interrupt}, on_train_end 1x" in output, output
    assert "Exception ignored" not in output, output
