"""Accompanies a ``fit`` through Lightning's loops: keeps its place, enters a resume, and saves when that is due."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from ..state.component import Place, noting_errors
from ..storage.plan import FitKind
from .internals.loggers.continuing import rewound_loggers
from .resuming.loading import warn_inexact
from .resuming.resume import Resume
from .resuming.start import FitStart
from .saving.autosave import Schedule
from .saving.autosaves import Autosaves
from .saving.ending import RunEnding
from .saving.progress import FitProgress
from .saving.stops import StopSaver
from .saving.writer import CheckpointWriter

T = TypeVar("T")


class LoopDriver:
    def __init__(
        self, writer: CheckpointWriter, progress: FitProgress, start: FitStart, stops: StopSaver, ending: RunEnding
    ) -> None:
        self._writer, self._progress, self._start, self._stops, self._ending = writer, progress, start, stops, ending
        self._run, self._trainer, self._host = writer.run, writer.run.trainer, writer.run.host
        self._follower, self._loops = writer.follower, writer.run.host.loops
        self.data = self._follower.parts.data
        self._pending: Resume | None = None
        self._resumed: Resume | None = None
        self._autosaves: Autosaves | None = None
        self._batches_until_late_notes = 0
        self.watches_batches = False
        """Whether ``before_batch`` and ``after_batch`` have anything to do. Most runs need not pay for them."""

    @property
    def follows(self) -> bool:
        """A run that can neither save nor has resumed pays nothing for bookmarks."""
        settings = self._run.settings
        if self._trainer.state.fn != "fit":
            return False
        is_wanted = settings.exact_resume or settings.autosave is not None or "SLURM_JOB_ID" in os.environ
        return self._start.plan.path is not None or self._stops.will_save or (is_wanted and not self._host.is_dev_run)

    @property
    def _is_for_real(self) -> bool:
        """The Tuner runs the loops too, before the training that is to be saved or resumed."""
        return not self._run.safe_points.is_tuning

    @property
    def is_training_for_real(self) -> bool:
        return self.follows and self._is_for_real

    @property
    def _next_resume(self) -> Resume | None:
        return self._pending if self._is_for_real else None

    def sanity_check(self, original: Callable[[], None]) -> None:
        is_due = self._trainer.enable_validation and self._trainer.num_sanity_val_steps and self.is_training_for_real
        with self._follower.parts.attributes.sanity_check() if is_due else nullcontext():
            original()

    def run_fit_loop(self, original: Callable[[], None]) -> None:
        start = self._start
        if not self.is_training_for_real:
            return original()
        if start.plan.kind is FitKind.FINISHED_BEFORE:
            return start.skip_training()
        self._pending = start.take_resume()
        if start.plan.path is not None:
            self._stops.note_source(start.plan.path)
        self._progress.begin(is_resuming=self._pending is not None)
        if (interval := self._run.settings.autosave) is not None and not self._host.is_dev_run:
            broadcast = self._trainer.strategy.broadcast if self._trainer.world_size > 1 else None
            self._autosaves = Autosaves(self._writer, Schedule(interval, broadcast))
        self.watches_batches = bool(start.plan.path or self._autosaves or self._host.timers)
        try:
            original()
        finally:  # the first step may also be the last
            self._autosaves = None  # with its buffer
            self._warn_of_lost_gradients()
        return None if start.is_idle else self._ending.after_training(start.plan)

    def is_fit_done(self, original: Callable[[], bool]) -> bool:
        resume = self._next_resume
        return False if resume is not None and resume.has_work_left else original()

    def start_training(self, original: Callable[[], None]) -> None:
        with nullcontext() if (resume := self._next_resume) is None else resume.starting_training():
            original()

    def _before(self, place: Place) -> AbstractContextManager[None]:
        return self._follower.before(place) if self.is_training_for_real else nullcontext()

    def start_epoch(self, original: Callable[[], None]) -> None:
        if not self.is_training_for_real:
            return original()
        if not self._follower.has_baseline:
            self._follower.take_baseline()
            if self._start.plan.kind is FitKind.CONTINUATION:
                self._continue_logs()
        if (resume := self._pending) is not None:
            resume.enter_epoch()
            if resume.place != "epoch":
                return None
            self._report(resume)
        self._progress.place()
        with self._before("epoch"):
            return original()

    def _continue_logs(self) -> None:
        """Lightning's own resume logs other steps than the run would have, so it takes nothing back."""
        positions = self._start.loading.log_positions if self._pending is not None else []
        self._writer.journal.rewind_logs(positions)
        if self._pending is not None:
            self._pending.continue_run(rewound_loggers(self._trainer, positions))

    def iterate(self, combined: object, original: Callable[[], T]) -> T:
        return self.data.iterate(combined, original, self._is_for_real) if self.follows else original()

    def start_loaders(self, original: Callable[[], None]) -> None:
        if (resume := self._next_resume) is not None:
            resume.enter_batches(original)
            resume.finish_batch(partial(self._report, resume))
        if resume is None or resume.place == "loaders":
            with self._before("loaders"):
                original()

    def _report(self, resume: Resume) -> None:
        self._pending, self._resumed, self._batches_until_late_notes = None, resume, 2
        self._progress.place()
        trainer = self._trainer
        self._start.loading.say(f"Resuming at epoch {trainer.current_epoch}, step {trainer.global_step}.")
        reasons = [reason for notes in self._host.all_gather(resume.notes) for reason in notes]
        if reasons and trainer.is_global_zero:
            warn_inexact(self._start.plan.path, reasons)

    def before_batch(self) -> None:
        if not self._is_for_real:
            return
        if self._batches_until_late_notes:
            self._batches_until_late_notes -= 1
            if not self._batches_until_late_notes:
                self._warn_late(self._follower.parts.attributes.late_notes, self.data.late_notes)
        self._warn_of_lost_gradients()
        is_between_steps = self._loops.batches_begun % self._trainer.accumulate_grad_batches == 0
        if self._autosaves is not None and is_between_steps and self._progress.has_progress:
            self._autosaves.save_if_due()

    def _warn_of_lost_gradients(self) -> None:
        parts = self._follower.parts
        self._warn_late(parts.gradients.late_notes, parts.attributes.gradient_notes)

    def _warn_late(self, *sources: Callable[[], Iterator[str]]) -> None:
        if self._resumed is None:
            return
        notes: list[str] = []
        with noting_errors("the resumed state could not be compared", notes):
            notes += [note for source in sources for note in source()]
        if notes:
            warn_inexact(self._start.plan.path, notes)

    def after_batch(self) -> None:
        progress = self._progress
        if not progress.is_ended_early or progress.is_late or not self.is_training_for_real:
            return
        if progress.has_progress and self._stops.will_save:
            self._stops.save_at_limit()

    def run_evaluation(self, original: Callable[[], T]) -> T:
        if not self._trainer.validating or not self._run.safe_points.are_open:
            return original()
        with self._before("validation"):
            results = original()
        self._warn_late(lambda: self.data.late_notes("validation"))
        return results

    def end_epoch(self, original: Callable[[], None]) -> None:
        if not self.is_training_for_real:
            return original()
        if not self._batches_until_late_notes:
            self._warn_late(self.data.late_notes)  # of workers that had given no batch by then
        if notes := list(self.data.end_epoch()):
            warn_inexact(self._start.plan.path, notes)
        with nullcontext() if self._resumed is None else self._resumed.ending_epoch():
            return original()
