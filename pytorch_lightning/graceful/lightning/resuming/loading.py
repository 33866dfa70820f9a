"""Carries out a ``ResumePlan`` around Lightning's loading, and decides whose resume follows: ours or Lightning's."""

import os
from collections.abc import Mapping

from ...base.console import announce, warn
from ...base.log import swallowing
from ...state import stored
from ...storage import identity as identities
from ...storage.header import KEY, Header, Identity, header_in, is_ordinary
from ...storage.log_position import LogPosition
from ...storage.plan import FitKind, ResumePlan
from ...storage.records import StateDirectory
from ..following.follower import Follower
from ..internals.checkpointing import TrainerFiles
from ..internals.loggers.continuing import continue_logs, relocate_logs
from ..run import Run
from ..saving.private_state import PrivateState, read_private_state
from .resume import Resume

_MOST_REASONS = 8


def warn_inexact(path: object, reasons: list[str]) -> None:
    shown = list(dict.fromkeys(reasons))
    if len(shown) > _MOST_REASONS:
        shown[_MOST_REASONS:] = [f"and {len(shown) - _MOST_REASONS} more"]
    warn(
        f"The resume from {path} is not exact: {'; '.join(shown)}. Training goes on. To make it exact, keep such state"
        " in a `state_dict`, seed the data, and resume with the settings that the run had."
    )


def _is_same_save(one: Header | None, other: Header | None) -> bool:
    """The file may have been replaced since the plan was made. Under DeepSpeed, each rank has a header of its own."""
    return one is not None and other is not None and all(one.get(key) == other.get(key) for key in ("run", "batches"))


class Loading:
    def __init__(self, run: Run, files: TrainerFiles, plan: ResumePlan, identity: Identity | None) -> None:
        self._run, self._trainer, self._files, self.plan, self._identity = run, run.trainer, files, plan, identity
        self._private: PrivateState | None = None
        self.header: Header | None = None
        """Of the checkpoint, once Lightning has read it."""
        self.log_positions: list[LogPosition] = []

    def prepare(self, state: StateDirectory) -> None:
        """Gives a run that goes on its directories and its loggers' versions back, before anything uses them."""
        plan, trainer = self.plan, self._trainer
        for message in plan.messages:
            self.say(message)
        if trainer.is_global_zero:
            for warning in plan.warnings:
                warn(warning)
        if plan.kind not in (FitKind.CONTINUATION, FitKind.FINISHED_BEFORE) or not (plan.header and plan.path):
            return
        if is_ordinary(plan.header) and plan.kind is FitKind.CONTINUATION:
            private = read_private_state(state, plan.header) if trainer.is_global_zero else None
            self._private = PrivateState.from_bytes(trainer.strategy.broadcast(private), plan.header)
        self.log_positions = self._private.log_positions if self._private else plan.header["logs"]
        if plan.header["occasion"] == "error" and plan.record is not None:  # only rank 0 knows a service's run
            known = {position["kind"] for position in self.log_positions}
            earlier = (position for position in plan.record.header["logs"] if position["kind"] not in known)
            self.log_positions = [*self.log_positions, *earlier]
        if plan.moves_back and plan.record is not None:
            self._files.move_to(plan.record.directories)
            relocate_logs(trainer, plan.record.log_roots)
        continue_logs(trainer, self.log_positions, os.path.dirname(plan.path))
        self._files.allow_old_config()

    def say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            announce(message)

    def read(self, checkpoint: Mapping[str, object], follower: Follower) -> Resume | None:
        """None leaves the resume to Lightning."""
        header = self.header = header_in(checkpoint)
        if self.plan.kind in (FitKind.CONTINUATION, FitKind.FINISHED_BEFORE):
            with swallowing("take over the checkpoint callbacks' files"):
                self._files.take_over_checkpointers(checkpoint, self.plan.later)
        if KEY not in checkpoint or self.plan.kind is FitKind.FINISHED_BEFORE:
            return None
        if header is not None and is_ordinary(header) and not self._run.settings.exact_resume:
            self.leave_to_lightning("exact_resume is off")
            return None
        if self._private is not None and _is_same_save(header, self.plan.header):
            checkpoint = {**checkpoint, KEY: self._private.entry}
        self._private = None
        resume, reasons = self._unpack(checkpoint, follower) if follower.is_exact else (None, [])
        if reasons := [each for some in self._run.host.all_gather(reasons) for each in some]:
            if resume is not None:
                resume.abandon()
            if self._trainer.is_global_zero:
                warn_inexact(self.plan.path, reasons)
            return None
        if (
            self.is_continuation
            and header
            and self._identity
            and identities.has_other_seed(header["identity"], self._identity)
        ):
            self.say("The script's seed is not the run's. The run goes on with its own random generators.")
        return resume

    def _unpack(self, checkpoint: Mapping[str, object], follower: Follower) -> tuple[Resume | None, list[str]]:
        try:
            snapshot, ranks = stored.unpack(checkpoint, self._trainer.global_rank)
        except stored.UnusableState as reason:
            return None, [str(reason)]
        if not {"loops", "data"} <= snapshot.parts.keys():
            return None, snapshot.notes
        return Resume(self._run, follower, checkpoint, snapshot, ranks, is_continuation=self.is_continuation), []

    @property
    def is_continuation(self) -> bool:
        """Also for a stop checkpoint whose header only loading could show, or that is of format 1 and has none."""
        if self.plan.header is not None:
            return self.plan.kind is FitKind.CONTINUATION
        if self.header is None:
            return True
        is_same = self._identity is not None and not identities.differences(self.header["identity"], self._identity)
        return is_same and not is_ordinary(self.header)

    @property
    def is_from_unfinished_run(self) -> bool:
        header = self.header
        return self.is_continuation or header is None or not (is_ordinary(header) and header["is_at_limit"])

    def leave_to_lightning(self, why: str) -> None:
        if why:
            self.say(f"Lightning's own resume takes over, with other batches than the run would have had: {why}.")
