"""Steers one Trainer call through its loading and its loops. ``resume_patches`` says what each method wraps."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from ..base.console import warn
from ..control.run import Run
from ..state.component import Place, noting_errors
from .internals.loggers.continuing import rewind_logs, rewound_loggers
from .resuming.loading import Loading, warn_inexact
from .resuming.resume import Resume
from .saving.autosave import Schedule
from .saving.keeper import RunKeeper
from .saving.ordinary import OrdinarySaves

T = TypeVar("T")


class Steering:
    def __init__(self, run: Run, watch_batches: Callable[[], None]) -> None:
        """``watch_batches`` has ``before_batch`` and ``after_batch`` called. Most runs need not pay for that."""
        self._watch_batches = watch_batches
        self._run, self.trainer, self._host, self._loops = run, run.trainer, run.host, run.host.loops
        self.keeper = RunKeeper(run)
        self.follower = self.keeper.follower
        self.data = self.follower.parts.data
        self.saves = OrdinarySaves(self.keeper, lambda: self._is_training_for_real)
        self._loading = Loading(self.keeper)
        self._resume: Resume | None = None
        self._resumed: Resume | None = None
        self._question: Callable[[], object] | None = None
        self._answer: object = None
        self._autosave: Schedule | None = None
        self._batches_until_late_notes = 0

    @property
    def follows(self) -> bool:
        """A run that can neither save nor has resumed pays nothing for bookmarks."""
        trainer, settings = self.trainer, self._run.settings
        if trainer.state.fn != "fit":
            return False
        is_wanted = settings.exact_resume or settings.autosave is not None or "SLURM_JOB_ID" in os.environ
        return self.keeper.source is not None or self.keeper.will_save or (is_wanted and not self._host.is_dev_run)

    @property
    def _is_for_real(self) -> bool:
        """The Tuner runs the loops too, before the training that is to be saved or resumed."""
        return not self._run.safe_points.is_tuning

    @property
    def _is_training_for_real(self) -> bool:
        return self.follows and self._is_for_real

    @property
    def _next_resume(self) -> Resume | None:
        return self._resume if self._is_for_real else None

    # Loading

    def parse_ckpt_path(self, path: object, original: Callable[[], T]) -> T | str | None:
        if path is not None and path != "last":
            return original()
        if self.trainer.state.fn != "fit":
            return (path == "last" and self._loading.choose("last").path) or original()
        self._question = lambda: self._loading.decide(path == "last", original)
        return None

    def decide(self) -> None:
        if self.trainer.state.fn == "fit":
            with suppress(Exception):
                self.keeper.identity  # noqa: B018
        if self._question is not None:
            question, self._question = self._question, None
            self._answer = question()

    def resume_start(self, path: T, original: Callable[[T], None]) -> None:
        answer, self._answer = self._answer, None
        if self._is_training_for_real:
            self.follower.before_loading()
        original(path or answer)  # type: ignore[arg-type]
        checkpoint, source = self.keeper.files.loaded()
        if checkpoint and self.trainer.state.fn == "fit" and self._is_for_real and not self.follower.has_baseline:
            self._resume = self._loading.read(checkpoint, source)

    def may_remove(self, original: Callable[[], bool]) -> bool:
        """Lightning spares the file that it resumed from, which a run that never stopped would have replaced."""
        with nullcontext() if self._loading.choice.header is None else self.keeper.files.as_if_not_resumed():
            return original()

    # The loops

    def sanity_check(self) -> AbstractContextManager[None]:
        is_due = self.trainer.enable_validation and self.trainer.num_sanity_val_steps
        attributes = self.follower.parts.attributes
        return attributes.sanity_check() if is_due and self._is_training_for_real else nullcontext()

    def run_fit_loop(self, original: Callable[[], None]) -> None:
        if not self._is_training_for_real:
            return original()
        keeper, loading = self.keeper, self._loading
        if self._resume is not None:
            if (obstacle := self._resume.obstacle(loading.header, loading.is_unfinished)) is None:
                self._resume.enter_fit_loop(loading.header and loading.header["world_size"])
            else:
                loading.leave_to_lightning(obstacle)
                self._resume.abandon()
                self._resume = None
        # Until a batch is done, Lightning may still be finding its way from a checkpoint that it resumes by itself.
        keeper.batches_at_start = -1 if self._resume is not None else self._loops.batches_done
        if (interval := self._run.settings.autosave) is not None and not self._host.is_dev_run:
            broadcast = self.trainer.strategy.broadcast if self.trainer.world_size > 1 else None
            self._autosave = Schedule(interval, broadcast)
        try:
            original()
        finally:  # the first step may also be the last
            self._warn_of_lost_gradients()
        keeper.has_ended = True
        if self._loops.has_done_all or not (self.trainer.should_stop and self._host.is_time_up):
            keeper.finish()
        return None

    def is_fit_done(self, original: Callable[[], bool]) -> bool:
        return False if (resume := self._next_resume) is not None and resume.has_work_left else original()

    def start_training(self, original: Callable[[], None]) -> None:
        with nullcontext() if (resume := self._next_resume) is None else resume.starting_training():
            original()

    def _before(self, place: Place) -> AbstractContextManager[None]:
        return self.follower.before(place) if self._is_training_for_real else nullcontext()

    def start_epoch(self, original: Callable[[], None]) -> None:
        if not self._is_training_for_real:
            return original()
        if self._resume is not None or self._autosave is not None or self._host.timers:
            self._watch_batches()
        if not self.follower.has_baseline:
            self.follower.take_baseline()
            if (header := self._loading.choice.header) is not None and self._resume is not None:
                rewind_logs(self.trainer, header["logs"], {})
                self._resume.continue_run(rewound_loggers(self.trainer, header["logs"]))
        if (resume := self._resume) is not None:
            resume.enter_epoch()
            if resume.place != "epoch":
                return None
            self._report(resume)
        self.keeper.is_placed = True
        with self._before("epoch"):
            return original()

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
        self._resume, self._resumed, self.keeper.is_placed = None, resume, True
        self._batches_until_late_notes = 2
        trainer = self.trainer
        self._loading.say(f"Resuming at epoch {trainer.current_epoch}, step {trainer.global_step}.")
        if reasons := [reason for notes in self.keeper.files.gather(resume.notes) for reason in notes]:
            warn_inexact(self.keeper.source, reasons)

    def before_batch(self) -> None:
        if (self._resumed is None and self._autosave is None) or not self._is_for_real:
            return
        if self._batches_until_late_notes:
            self._batches_until_late_notes -= 1
            if not self._batches_until_late_notes:
                self._warn_late(self.follower.parts.attributes.late_notes, self.data.late_notes)
        self._warn_of_lost_gradients()
        is_between_steps = self._loops.batches_begun % self.trainer.accumulate_grad_batches == 0
        if self._autosave is not None and is_between_steps and self.keeper.has_progress:
            self._autosave.save_if_due(self.keeper.autosave)

    def _warn_of_lost_gradients(self) -> None:
        parts = self.follower.parts
        self._warn_late(parts.gradients.late_notes, parts.attributes.gradient_notes)

    def _warn_late(self, *sources: Callable[[], Iterator[str]]) -> None:
        if self._resumed is None:
            return
        notes: list[str] = []
        with noting_errors("the resumed state could not be compared", notes):
            notes += [note for source in sources for note in source()]
        if notes:
            warn_inexact(self.keeper.source, notes)

    def after_batch(self) -> None:
        """``max_time`` is about to end the epoch as if it were over."""
        keeper, loops = self.keeper, self._loops
        if not (self.trainer.should_stop and self._is_training_for_real):
            return
        if keeper.is_late or not (keeper.will_save and keeper.has_progress):
            return
        is_due = self._host.is_time_up and loops.is_stopping and not loops.has_done_all
        if bool(self._host.timers) and self.trainer.strategy.broadcast(is_due):
            with self.follower.before("validation"):
                try:
                    keeper.save_and_say("stop")
                except Exception as error:
                    warn(f"No stop checkpoint was saved at the time limit: {error}")
            keeper.is_late = True

    def run_evaluation(self, original: Callable[[], T]) -> T:
        if not self.trainer.validating or not self._run.safe_points.are_open:
            return original()
        with self._before("validation"):
            results = original()
        self._warn_late(lambda: self.data.late_notes("validation"))
        return results

    def end_epoch(self, original: Callable[[], None]) -> None:
        if not self._is_training_for_real:
            return original()
        if not self._batches_until_late_notes:
            self._warn_late(self.data.late_notes)  # of workers that had given no batch by then
        if notes := list(self.data.end_epoch()):
            warn_inexact(self.keeper.source, notes)
        with nullcontext() if self._resumed is None else self._resumed.ending_epoch():
            return original()
