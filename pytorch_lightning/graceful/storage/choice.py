"""Which checkpoint a call continues from, if the user names none. Rank 0 decides."""

from dataclasses import dataclass, field
from typing import Literal

from ..base.console import warn
from .catalog import OUR_NAME, REQUEUE_NAME, Catalog, File, SavedRun
from .header import Header
from .identity import Identity, differences, has_same_command
from .slurm import Job

Request = Literal["last", "auto", "none"]
"""``ckpt_path="last"``; or no ``ckpt_path``, with and without ``auto_resume``."""


class AllDamaged(OSError):
    """There are checkpoints to continue from, and none of them is whole."""


@dataclass
class Choice:
    path: str | None = None
    """None leaves it to Lightning."""
    header: Header | None = None
    our_files: list[str] = field(default_factory=list)
    """The run's stop checkpoints, autosaves and requeue files."""
    later: str | None = None
    """A file from the end that a time limit gave the run, after the chosen one."""
    forbidden: list[str] = field(default_factory=list)
    """Requeue files that Lightning must not take either."""
    messages: list[str] = field(default_factory=list)


@dataclass
class Chooser:
    catalog: Catalog
    identity: Identity
    names: list[str]
    job: Job | None

    def choose(self, request: Request) -> Choice:
        runs = self._candidates(request)
        choice = Choice(forbidden=[file.path for file in self.catalog.files if file.header and _is_requeue(file)])
        if runs and runs[0].is_alive and request != "none":
            choice.messages.append(f"The run of {runs[0].furthest.path} is still alive, so this is another one.")
        runs = [run for run in runs if not run.is_alive]
        if runs and not runs[0].is_finished:
            self._continue(runs[0], choice, request)
        elif not runs and (request == "last" or self.job is not None):
            choice.path = self._without_header(request)
        if request != "none" or choice.path:
            self._account_for_damage(choice, has_whole_files=bool(runs))
        if choice.path is None and not choice.messages:
            choice.messages += self._advice(request)[:1]
        return choice

    def _candidates(self, request: Request) -> list[SavedRun]:
        runs = [run for run in self.catalog.runs() if not self._is_requeued_by_another_job(run)]
        if requeued := [run for run in runs if self._has_come_back(run)]:
            return requeued
        if request == "none":
            return []
        runs = [run for run in runs if self._is_same(run) or (request == "last" and self._shares_directory(run))]
        # A script's fits can share a directory, as folds do.
        siblings = [run for run in runs if has_same_command(run.header["identity"], self.identity)]
        others = [run for run in siblings if run.header["identity"]["ordinal"] != self.identity["ordinal"]]
        return [run for run in runs if run not in others] if len(others) < len(siblings) else runs

    def _is_same(self, run: SavedRun) -> bool:
        return self._has_our_names(run) and not differences(run.header["identity"], self.identity)

    def _has_our_names(self, run: SavedRun) -> bool:
        return not set(run.header["names"]).isdisjoint(self.names)

    def _shares_directory(self, run: SavedRun) -> bool:
        theirs = run.header["identity"]
        is_told_apart = any(
            None not in pair and pair[0] != pair[1]
            for pair in (
                (theirs["run_id"], self.identity["run_id"]),
                (theirs["array_task"], self.identity["array_task"]),
            )
        )
        is_here = any(file.shelf.is_named for file in run.files)
        return is_here and not is_told_apart and self._has_our_names(run)

    def _is_requeued_by_another_job(self, run: SavedRun) -> bool:
        job = run.header["job"]
        return (
            self.job is not None and job is not None and job["name"] != self.job["name"] and _is_requeue(run.furthest)
        )

    def _has_come_back(self, run: SavedRun) -> bool:
        """Whether this is that run's job, after a requeue."""
        theirs, ours = run.header["job"], self.job
        if ours is None or theirs is None or ours["name"] != theirs["name"]:
            return False
        has_requeued = any(map(_is_requeue, run.files))
        if self._is_same(run):
            return has_requeued or ours["restarts"] > theirs["restarts"]
        # A batch script may put the date into the arguments. Lightning takes the job's requeue file regardless.
        is_same_fit = all(run.header["identity"].get(name) == self.identity.get(name) for name in ("ordinal", "model"))
        return has_requeued and is_same_fit and ours["step"] == theirs["step"]

    def _continue(self, run: SavedRun, choice: Choice, request: Request) -> None:
        # Without `exact_resume`, ordinary checkpoints do not say whose they are.
        anonymous = (file for file in self.catalog.files if not file.has_snapshot and file.shelf == run.furthest.shelf)
        rival = max(anonymous, key=lambda file: file.step, default=None)
        is_overtaken = rival is not None and not run.header["marks_ordinary_files"] and rival.step > run.furthest.step
        choice.path, choice.header = rival.path if rival and is_overtaken else run.furthest.path, run.header
        choice.our_files = [file.path for file in run.files if file.is_ours]
        later = [(file.header["serial"], file.path) for file in run.files if file.header and file.header["is_late"]]
        choice.later = max(later)[1] if later and max(later)[0] > run.header["serial"] else None
        if request != "last":
            choice.messages.append(f"Continuing this script's unfinished run from {choice.path}")

    def _without_header(self, request: Request) -> str | None:
        """A stop checkpoint of version 0.1.0, or of a ``CheckpointIO`` whose files we cannot read."""
        files = [file for file in self.catalog.files if file.header is None]
        requeue = [file for file in files if _is_requeue(file) and self.job is not None]
        files = [file for file in files if file.shelf.is_named and (request == "last" or requeue)] + requeue
        stops = [file for file in files if OUR_NAME.fullmatch(file.name) and not file.is_passed]
        stops += requeue if self.job is not None and self.job["restarts"] else []
        furthest = max(stops, key=lambda file: (file.step, len(file.name), file.name), default=None)
        return furthest.path if furthest and furthest.step >= max(file.step for file in files) else None

    def _account_for_damage(self, choice: Choice, has_whole_files: bool) -> None:
        shelves = {file.shelf for file in self.catalog.files}
        ours = {file.shelf for run in self.catalog.runs() if self._is_same(run) for file in run.files}
        # Beyond the user's own directory, a shelf with nothing but damaged files may be ours, if it is the newest.
        newest = self.catalog.shelves[-1:]
        damaged = [
            each
            for each in self.catalog.damaged
            if each[1].is_named or each[1] in ours or (each[1] not in shelves and each[1] in newest)
        ]
        if damaged and not (has_whole_files or choice.path or any(shelf in shelves for _, shelf, _ in damaged)):
            reasons = "; ".join(f"{path}: {reason}" for path, _, reason in damaged)
            raise AllDamaged(f"There is no whole checkpoint to continue from ({reasons}). Remove these to start anew.")
        for path, _, reason in damaged:
            warn(f"Passing over {path}, which is damaged: {reason}.")
        if damaged and choice.path is None and not has_whole_files:
            whole = [
                file for file in self.catalog.files if file.header is None and file.shelf.is_named and file.step >= 0
            ]
            choice.path = max(whole, key=lambda file: file.step).path if whole else None

    def _advice(self, request: Request) -> list[str]:
        runs = self.catalog.runs()
        same = [run for run in runs if self._is_same(run)]
        if request == "none":
            paths = [run.furthest.path for run in same[:1] if not (run.is_finished or run.is_alive)]
            return [
                f"Starting anew. To continue this script's unfinished run, pass ckpt_path={path!r}" for path in paths
            ]
        differing = [(run, differences(run.header["identity"], self.identity)) for run in runs if not run.is_finished]
        return [
            f"Not continuing from {run.furthest.path}: its run differs in {' and '.join(found)}."
            for run, found in differing
            if not same and 1 <= len(found) <= 2 and not {"the script", "the array task"}.intersection(found)
        ]


def _is_requeue(file: File) -> bool:
    return bool(REQUEUE_NAME.fullmatch(file.name))
