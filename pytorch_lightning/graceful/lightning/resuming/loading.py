"""Finds the checkpoint that a ``fit`` goes on from, and decides whose resume it gets: ours or Lightning's."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from ...base.console import announce, warn
from ...state import stored
from ...storage import markers, slurm
from ...storage.catalog import REQUEUE_NAME, Catalog, is_same_place
from ...storage.choice import AllDamaged, Choice, Chooser, Request
from ...storage.header import KEY, Header, header_in
from ..internals.loggers.continuing import continue_logs
from ..saving.keeper import RunKeeper
from .resume import Resume

_MOST_REASONS = 8


def warn_inexact(path: object, reasons: list[str]) -> None:
    unique = list(dict.fromkeys(reasons))
    because = "; ".join(unique[:_MOST_REASONS]) + (
        f"; and {len(unique) - _MOST_REASONS} more" * (len(unique) > _MOST_REASONS)
    )
    warn(
        f"The resume from {path} is not exact: {because}. Training goes on. To make it exact, keep such state in a"
        " `state_dict`, seed the data, and resume with the settings that the run had."
    )


class Loading:
    def __init__(self, keeper: RunKeeper) -> None:
        self._keeper, self._run, self._trainer = keeper, keeper.run, keeper.run.trainer
        self.choice = Choice()
        self.header: Header | None = None
        self.is_unfinished = False

    def choose(self, request: Request) -> Choice:
        keeper, job = self._keeper, slurm.current_job()
        is_only_a_glance = request == "none" and job is None
        shelves = [keeper.files.requeue_shelf()] * (not is_only_a_glance) + keeper.files.shelves(is_only_a_glance)
        catalog = Catalog(shelves, only_if_unfinished=is_only_a_glance)
        return Chooser(catalog, keeper.identity, keeper.files.names(), job).choose(request)

    def decide(self, is_last: bool, ask_lightning: Callable[[], object]) -> object:
        """Once the ranks can talk, and before any logger is used. Returns the path to load."""
        trainer, files = self._trainer, self._keeper.files
        is_auto = self._run.settings.auto_resume and not self._run.host.is_dev_run
        request: Request = "last" if is_last or files.resumes_by_itself else "auto" if is_auto else "none"
        outcome: Choice | Exception = Choice()
        # A second `fit` of the same Trainer goes on in memory.
        if trainer.is_global_zero and (request == "last" or not trainer.global_step):
            try:
                outcome = self.choose(request)
            except OSError as error:  # starting from nothing instead could waste days
                outcome = error if request != "none" or isinstance(error, AllDamaged) else outcome
            except Exception as error:
                warn(f"lightning-graceful could not look for an unfinished run, and leaves it to Lightning: {error!r}")
        outcome = trainer.strategy.broadcast(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        choice = self.choice = outcome
        for message in choice.messages:
            self.say(message)
        if choice.path is None:
            found = ask_lightning()
            is_forbidden = any(is_same_place(str(found), path) for path in choice.forbidden)
            return None if is_forbidden else found
        if choice.header is not None:
            directory = os.path.dirname(choice.path)
            self._keeper.continue_run(
                choice.header,
                choice.our_files,
                None if REQUEUE_NAME.fullmatch(os.path.basename(choice.path)) else directory,
            )
            continue_logs(trainer, choice.header["logs"], directory)
            files.allow_old_config()
        return choice.path

    def say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            announce(message)

    def read(self, checkpoint: Mapping[str, object], path: str) -> Resume | None:
        trainer, keeper = self._trainer, self._keeper
        header = self.header = header_in(checkpoint)
        keeper.source = path
        with suppress(Exception):  # the resume matters more than the old files
            if self.choice.header is not None:
                keeper.files.take_over_checkpointers(checkpoint, self.choice.later)
            else:
                keeper.branch_off(path, header)
        if KEY not in checkpoint:
            return None
        is_ordinary = header is not None and header["occasion"] in ("ordinary", "hook")
        verdict = None if header is None or not is_ordinary else (self._objection(header), _is_unfinished(path, header))
        objection, self.is_unfinished = trainer.strategy.broadcast(verdict) or (None, True)
        self.is_unfinished |= self.choice.header is not None
        if objection is not None:
            self.leave_to_lightning(objection)
            return None
        resume, reasons = None, []
        try:
            snapshot, ranks = stored.unpack(checkpoint, trainer.global_rank)
            reasons = [] if {"loops", "data"} <= snapshot.parts.keys() else snapshot.notes
            resume = (
                None if reasons else Resume(self._run, keeper.follower, checkpoint, snapshot, ranks, self.is_unfinished)
            )
        except stored.UnusableState as reason:
            reasons = [str(reason)]
        if reasons := [each for some in keeper.files.gather(reasons, is_for_all=True) for each in some]:
            keeper.follower.parts.data.awaited = None
            if trainer.is_global_zero:
                warn_inexact(path, reasons)
            return None
        return resume

    def _objection(self, header: Header) -> str | None:
        if not self._run.settings.exact_resume:
            return "exact_resume is off"
        seed = os.environ.get("PL_GLOBAL_SEED")
        return None if seed is None or seed in header["seeds"] else "it was saved under another seed_everything"

    def leave_to_lightning(self, why: str) -> None:
        if why:
            self.say(f"Lightning's own resume takes over, with other batches than the run would have had: {why}.")


def _is_unfinished(path: str, header: Header) -> bool:
    return markers.is_unfinished(os.path.dirname(path), header["run"]) or not header["is_at_limit"]
