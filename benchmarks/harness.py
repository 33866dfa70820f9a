"""Lets the benchmarks use the tests' jobs, which are forked from a process that has imported Lightning."""

import importlib
import logging
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[1]
MODES = {"stock": {"PL_GRACEFUL": "0"}, "patched": {"PL_GRACEFUL": "1"}}
Result = TypeVar("Result")

sys.path.insert(0, str(ROOT / "tests"))
importlib.import_module("support.preload")
Fork = importlib.import_module("support.jobs").Fork
warnings.simplefilter("ignore")
logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)


@contextmanager
def scratch_directory() -> Iterator[None]:
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        try:
            yield
        finally:
            os.chdir(before)


def measure(job: Callable[..., Result], *args: object, env: dict[str, str] = MODES["patched"]) -> Result:
    """Runs the job in a process and a directory of its own."""
    with scratch_directory():
        return Fork(job, *args, env=env).result(300)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As docs/benchmarks.md has it, under the same title."""
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    print(f"\n## {title}\n", head, "|---" * len(header) + "|", *body, sep="\n", flush=True)


def spread(values: list[float], digits: int = 3) -> str:
    """The median and, in brackets, the quartiles; with fewer than eight values, the extremes."""
    low, _, high = statistics.quantiles(values) if len(values) >= 8 else (min(values), 0, max(values))
    return f"{statistics.median(values):.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def mean_with_margin(values: list[float], digits: int = 3) -> str:
    """The margin is two standard errors."""
    margin = 2 * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.{digits}f} ± {margin:.{digits}f}"
