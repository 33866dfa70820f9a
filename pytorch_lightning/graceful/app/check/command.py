"""Runs a script twice undisturbed and once with stops and resumes, and says whether the three agree."""

import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

from ...base.process import STOP_SIGNALS
from ...base.settings import SettingError, current_settings, is_enabled
from .journal import Journal
from .life import BatchRecord, Ending, Life
from .script import CannotCheck, live, python_arguments

USAGE = """usage: python -m lightning_graceful check SCRIPT [ARGUMENTS]

Tries whether the script's first fit resumes exactly, on a few steps and in a scratch directory.
Status 0: it does. 1: it does not, or it does not repeat itself even unstopped. 2: it could not be tried."""
_LINES_SHOWN = 30


class NotExact(Exception):
    """The runs differ. The message says where."""


def main(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    # The script has a session of its own, so only this process's cleanup can end it.
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.default_int_handler)
    try:
        arguments = python_arguments(words[1:] if words[:1] == ["--"] else words)
        current_settings()
        if not is_enabled():
            raise CannotCheck("PL_GRACEFUL turns the package off.")
        with tempfile.TemporaryDirectory(prefix="graceful-check-") as scratch:
            print(_check(arguments, os.path.realpath(scratch)))
    except NotExact as finding:
        print(finding)
        return 1
    except (CannotCheck, SettingError, OSError, KeyboardInterrupt) as reason:
        print(f"Could not check: {str(reason) or 'interrupted.'}", file=sys.stderr)
        return 2
    return 0


def _check(arguments: list[str], scratch: str) -> str:
    first, second = (Life(os.path.join(scratch, name)) for name in ("first", "second"))
    ending = _run_undisturbed(arguments, first, "Running undisturbed")
    steps = first.steps(0)
    if len(steps) < 2:
        raise CannotCheck(f"fit ran {len(steps)} training batches, and a stop needs one before it and one after.")
    _run_undisturbed(arguments, second, "Running undisturbed again")
    if difference := _first_difference(first, [second], is_finished=True):
        raise NotExact(
            f"The script does not repeat itself, even unstopped: {difference}.\n"
            "Call seed_everything(0, workers=True) first, seed the script's own generators, and on a GPU pass "
            "deterministic=True to the Trainer."
        )
    resumes = _run_with_stops(arguments, first, os.path.join(scratch, "stopped"))
    epochs = len({step.epoch for step in steps})
    verdict = f"Exact: batches, losses and weights agree. Batches: {len(steps)}, epochs: {epochs}, resumes: {resumes}."
    if not ending.script_saves:
        verdict += "\nThe Trainer has checkpointing off, so a real stop saves nothing. Turn it on."
    return verdict


def _live_and_restore(arguments: list[str], life: Life, title: str) -> int:
    journal = Journal(life)
    journal.begin()
    try:
        return live(arguments, life, title)
    finally:
        with _uninterrupted():
            journal.restore()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts a signal off until the end. Blocking it would not do, since another thread could take it."""
    received: list[int] = []
    before = {signum: signal.signal(signum, lambda number, _: received.append(number)) for signum in STOP_SIGNALS}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)
    if received:
        raise KeyboardInterrupt


def _run_undisturbed(arguments: list[str], life: Life, title: str) -> Ending:
    status = _live_and_restore(arguments, life, title)
    shutil.rmtree(life.checkpoints, ignore_errors=True)
    if (ending := life.ending()) is None:
        what = f"failed with status {status}" if status else "ended without calling Trainer.fit"
        raise CannotCheck(f"the script {what}.{_last_lines(life)}")
    return ending


def _run_with_stops(arguments: list[str], whole: Life, run: str) -> int:
    """Runs the script with stops, compares it with ``whole``, and returns the number of resumes."""
    lives: list[Life] = []
    checkpoint = None
    for stop in [*_stops(whole.steps(0)), None]:
        life = Life(run, len(lives), checkpoint, stop.place if stop else None)
        lives.append(life)
        title = f"{'Resuming' if checkpoint else 'Running'} {f'until a stop at {stop}' if stop else 'to the end'}"
        _live_and_restore(arguments, life, title)
        for warning in dict.fromkeys(re.findall(r"Warning: (.*not exact.*)", _output(life))):
            print(f"  It warns: {warning}")
        ending = life.ending()
        is_finished = ending is not None and not ending.was_stopped
        if difference := _first_difference(whole, lives, is_finished):
            raise NotExact(f"Not exact: {difference}.")
        if ending is None and checkpoint:
            raise NotExact(f"Not exact: the resumed script fails.{_last_lines(life)}")
        if ending is None or ending.checkpoint is None:
            break
        checkpoint = ending.checkpoint
    has_all_steps = sum(len(life.steps(0)) for life in lives) == len(whole.steps(0))
    if len(lives) == 1 or not has_all_steps:
        raise CannotCheck(f"the stop saved no checkpoint. See `python -m lightning_graceful`.{_last_lines(life)}")
    return len(lives) - 1


def _stops(steps: list[BatchRecord]) -> list[BatchRecord]:
    """Picks the batches to stop after: inside the first epoch, at its end, and inside the second."""
    first, second = ([step for step in steps if step.epoch == steps[0].epoch + number] for number in (0, 1))
    wanted = [first[(len(first) - 1) // 3], first[-1], *second[len(second) // 3 :][:1]]
    return [step for step in steps[:-1] if step in wanted]


def _first_difference(whole: Life, lives: list[Life], is_finished: bool) -> str | None:
    found = []
    for rank in whole.ranks():
        steps = [step for life in lives for step in life.steps(rank)]
        for number, (expected, got) in enumerate(zip_longest(whole.steps(rank), steps)):
            if expected != got and (got or is_finished):
                kind, text = _describe(expected, got)
                found.append((number, kind, f"{text} on rank {rank}" if len(whole.ranks()) > 1 else text))
                break
    return min(found)[-1] if found else None


def _describe(expected: BatchRecord | None, got: BatchRecord | None) -> tuple[int, str]:
    """Words a difference, after a number that sorts causes first: one rank's batch changes every rank's weights."""
    if expected is None or got is None:
        return 0, f"the run ends before {expected}" if expected else f"the run goes on past its end, to {got}"
    if expected[:3] != got[:3]:
        return 0, f"{got} comes in the place of {expected}"
    if expected.batch != got.batch:
        return 1, f"{got} differs in the batch"
    if expected.loss != got.loss:
        return 2, f"{got} differs in the loss"
    names = (name for name in expected.weights | got.weights if expected.weights.get(name) != got.weights.get(name))
    return 3, f"{got} differs in the weights, first in {next(names)}"


def _output(life: Life) -> str:
    return life.output.read_text(encoding="utf-8", errors="replace")


def _last_lines(life: Life) -> str:
    lines = [line for line in _output(life).splitlines() if line.strip()][-_LINES_SHOWN:]
    return "".join(f"\n  | {line}" for line in lines)
