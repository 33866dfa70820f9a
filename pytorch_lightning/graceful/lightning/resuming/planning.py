"""Turns what a Trainer call asks for into the same ``ResumePlan`` on all ranks."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...base.console import warn
from ...base.hydra import current_hydra_job
from ...base.log import note_swallowed, swallowing
from ...base.report import last_report
from ...base.settings import SettingError
from ...storage import slurm
from ...storage.choice import Chooser
from ...storage.header import Identity
from ...storage.last import mend_last
from ...storage.locations import is_same_place, is_url
from ...storage.matching import Query, Request
from ...storage.plan import CannotResume, FitKind, ResumePlan
from ...storage.records import StateDirectory
from ..internals.checkpointing import TrainerFiles
from ..run import Run
from .introduction import is_rehearsal


@dataclass(frozen=True)
class Wish:
    """The call's ``ckpt_path``."""

    path: str | None = None
    is_last: bool = False
    ask_lightning: Callable[[], str | None] = lambda: None


class Planner:
    def __init__(self, run: Run, files: TrainerFiles, state: StateDirectory, identity: Identity | None) -> None:
        self._run, self._trainer, self._files, self._state, self._identity = run, run.trainer, files, state, identity

    def for_fit(self, wish: Wish) -> ResumePlan:
        """Once the ranks can talk, and before any logger is used."""
        outcome: ResumePlan | Exception | None = None
        if self._trainer.global_rank == 0:
            try:
                outcome = self._choose(wish)
            except (CannotResume, SettingError) as error:
                outcome = error
        outcome = self._trainer.strategy.broadcast(outcome)
        if not isinstance(outcome, ResumePlan):
            assert outcome is not None
            raise outcome
        return self._with_lightnings_choice(outcome, wish) if outcome.asks_lightning else outcome

    def for_evaluation(self, wish: Wish) -> str | None:
        """Each rank looks for itself, since Lightning asks before there is a process group."""
        plan = self._choose(wish)
        return (self._with_lightnings_choice(plan, wish) if plan.asks_lightning else plan).path

    def _choose(self, wish: Wish) -> ResumePlan:
        as_in_stock = ResumePlan(FitKind.BRANCH, wish.path) if wish.path else ResumePlan(asks_lightning=True)
        if self._identity is None:
            return as_in_stock
        try:
            query = self._query(wish, self._identity)
            if query.request is Request.NOTHING and self._trainer.global_step and not (wish.path or query.run_prefix):
                return replace(as_in_stock, messages=self._going_on_in_memory())
            plan = Chooser(query, self._state).plan()
        except (CannotResume, SettingError):
            raise
        except Exception as error:
            note_swallowed(error, "look for an unfinished run")
            if wish.is_last or self._run.settings.auto_resume or self._run.settings.resume:
                warn(f"lightning-graceful could not look for an unfinished run, and leaves it to Lightning: {error!r}")
            return as_in_stock
        if not is_rehearsal(self._trainer):
            return plan
        kind = FitKind.BRANCH if plan.path else FitKind.NEW
        return replace(plan, kind=kind, record=None, own_files=[], moves_back=False, messages=[])

    def _query(self, wish: Wish, identity: Identity) -> Query:
        files, job, request = self._files, slurm.current_job(), self._request(wish)
        prefix = self._run.settings.resume if self._is_a_life else None
        is_searching = wish.path is None and (job is not None or request is not Request.NOTHING)
        return Query(
            request=request,
            identity=identity,
            names=files.name_digests(),
            directories=files.candidate_directories(may_fix_version=is_searching),
            requeue_directory=files.requeue_directory(),
            job=job,
            path=wish.path,
            run_prefix=None if prefix == "new" else prefix,
            is_under_hydra=current_hydra_job() is not None,
            is_fit=self._trainer.state.fn == "fit",
        )

    @property
    def _is_a_life(self) -> bool:
        return self._trainer.state.fn == "fit" and not is_rehearsal(self._trainer)

    def _request(self, wish: Wish) -> Request:
        settings = self._run.settings
        is_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if settings.resume == "new" and self._is_a_life and not is_restarted:
            return Request.AFRESH
        if wish.is_last or (self._files.resumes_by_itself and wish.path is None):
            return Request.LAST
        # A Trainer that has trained goes on in memory, unless a checkpoint has just that state, and the optimizer's.
        is_in_memory = self._trainer.global_step and wish.path is None and self._checkpoint_of_last_call() is None
        return Request.AUTO_RESUME if settings.auto_resume and self._is_a_life and not is_in_memory else Request.NOTHING

    def _checkpoint_of_last_call(self) -> str | None:
        report = last_report(self._trainer)
        return None if report is None else report.checkpoint

    def _going_on_in_memory(self) -> list[str]:
        if (path := self._checkpoint_of_last_call()) is None or not self._is_a_life:
            return []
        return [f"Going on with a new optimizer, from the epoch's start. To go on exactly, pass ckpt_path={path!r}"]

    def _with_lightnings_choice(self, plan: ResumePlan, wish: Wish) -> ResumePlan:
        path = None
        with swallowing("look for a remote last checkpoint"):
            if wish.is_last and any(map(is_url, self._files.named_directories())):
                path = self._mended(None)  # first, or Lightning would warn that there is none
        if path is None and (found := wish.ask_lightning()) is not None:
            path = self._mended(found) if wish.is_last else found
        if path is None or any(is_same_place(path, other) for other in plan.forbidden):
            return plan
        return replace(plan, kind=FitKind.BRANCH, path=path)

    def _mended(self, found: str | None) -> str | None:
        with swallowing("look for a better last checkpoint"):
            pattern = "|".join(map(re.escape, self._files.last_names()))
            directories = self._files.candidate_directories(may_fix_version=True)
            return mend_last(found, directories, pattern, for_fit=self._trainer.state.fn == "fit")
        return found
