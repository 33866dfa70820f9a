"""Saves a ``fit`` that is stopped or has failed, and says how to go on."""

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...base.console import announce, is_notebook_kernel, warn
from ...base.log import note_swallowed
from ...base.report import NamedStep
from ...storage import slurm
from ...storage.header import Header, Occasion
from .errors import ErrorSaver
from .progress import FitProgress
from .writer import CheckpointWriter, PreparedSave

_SLOW_SAVE_SECONDS = 1.0


class StopSaver:
    """The keeper of the run's safe points."""

    def __init__(self, writer: CheckpointWriter, progress: FitProgress, errors: ErrorSaver) -> None:
        self._writer, self._progress, self._errors = writer, progress, errors
        self._run, self._trainer, self._follower = writer.run, writer.run.trainer, writer.follower
        self._source: str | None = None
        self._unfinishable_validation: tuple[int, bool] | None = None
        self.checkpoint: str | None = None
        self._submitit_signal = slurm.submitit_signal()
        if self._submitit_signal is not None:
            self._run.listener.defer(self._submitit_signal)

    def note_source(self, path: str) -> None:
        """The checkpoint that this life began with, which still serves after a stop before the first batch."""
        self._source = path

    @property
    def will_save(self) -> bool:
        settings = self._run.settings
        has_somewhere = self._writer.files.has_checkpointer or settings.autosave is not None or settings.auto_resume
        is_fit = self._trainer.state.fn == "fit" and not self._run.host.is_dev_run
        return is_fit and settings.checkpoint and has_somewhere

    @property
    def can_stop_within_accumulation(self) -> bool:
        return self._follower.is_exact and self._follower.parts.gradients.can_save_within_accumulation

    @property
    def awaits_step(self) -> bool:
        return self._follower.parts.gradients.awaits_step

    @property
    def awaits_end_of_validation(self) -> bool:
        """Ranks vote once, since their validations may be uneven."""
        if not self._trainer.validating:
            return False
        if self._trainer.world_size == 1:
            return not self._follower.can_take_back_validation
        batches = self._run.host.loops.batches_done
        if self._unfinishable_validation is None or self._unfinishable_validation[0] != batches:
            self._unfinishable_validation = batches, not self._run.host.minimum(self._follower.can_take_back_validation)
        return self._unfinishable_validation[1]

    def saving_steps(self, error: BaseException) -> Iterator[NamedStep]:
        run, progress, signal = self._run, self._progress, self._run.request.signal
        can_save = run.safe_points.has_stopped and progress.has_progress and not progress.is_late
        if not run.safe_points.has_stopped and self._errors.applies_to(error):
            yield "save error checkpoint", partial(self._save_after, error)
        if signal is not None and signal in (self._submitit_signal, run.host.requeue_signal):
            if can_save:
                yield "save requeue checkpoint", partial(self._save_and_say, "requeue")
                if self.checkpoint is None:
                    return  # the job would come back only to repeat its work, again and again
            # Before the hooks, which may take longer than the job has left.
            if signal == self._submitit_signal:
                yield "submitit's handler", run.listener.call_deferred
            elif self._trainer.is_global_zero and isinstance(error, SystemExit) and error is run.request.raised:
                yield "requeue job", slurm.requeue
        elif can_save and self.will_save:
            yield "save stop checkpoint", partial(self._save_and_say, "stop")
        elif run.safe_points.has_stopped and self.will_save and not (progress.is_late or progress.has_ended):
            self.checkpoint = self._source

    def save_at_limit(self) -> None:
        """``max_time``, or a lowered ``max_steps``, is about to end the epoch as if it were over."""
        with self._follower.before("validation"):
            try:
                self._save_and_say("stop")
            except Exception as error:
                note_swallowed(error, "save at the limit")
                warn(f"No stop checkpoint was saved at the limit: {error}")
        self._progress.pass_limit()

    def _save_and_say(self, occasion: Occasion) -> None:
        self._follower.parts.data.undo_failed_fetch()
        with _saying_if_slow("Saving the checkpoint…" if self._trainer.is_global_zero else None):
            save = self._writer.write(occasion, is_ending=self._run.safe_points.has_stopped)
        self.checkpoint = save.path
        if save.header is not None and self._trainer.is_global_zero:
            advice = [] if occasion == "requeue" else self.how_to_resume(save.path, save.header)
            announce("\n".join([f"Saved {save.path}", *advice]))

    def _save_after(self, error: BaseException) -> None:
        with _saying_if_slow("Saving the last finished step…" if self._trainer.is_global_zero else None):
            save = self._errors.save(error)
        self.checkpoint = save.path if isinstance(save, PreparedSave) else save
        if isinstance(save, PreparedSave) and save.header is not None:
            line = f"Saved {save.path}, with the last finished step"
            advice = [*self.how_to_resume(save.path, save.header), *self._errors.failed_runs_line(save.path)]
            announce("\n".join([line, *advice]), on_every_rank=True)

    def how_to_resume(self, path: str, header: Header) -> list[str]:
        if not header["is_finite"] and self._writer.journal.furthest not in (None, path):
            path = str(self._writer.journal.furthest)
            return [f"Its weights are not finite, so a resume takes {path}", *self._ways_to_resume(path, header)]
        return self._ways_to_resume(path, header)

    def _ways_to_resume(self, path: str, header: Header) -> list[str]:
        is_automatic = self._run.settings.auto_resume
        by_path = f"Resume with: trainer.fit(..., ckpt_path={path!r})"
        if self._writer.files.is_run_by_cli:
            by_path = f"Resume with: --ckpt_path {shlex.quote(path)}"
        if is_notebook_kernel():
            return ["To resume, call fit again." if is_automatic else by_path]
        by_id = f"PL_GRACEFUL_RESUME={header['run']} in front of the same command"
        if is_automatic and not header["identity"]["turn"]:
            return [f"To resume, run the same command again. If its directory is new each time, put {by_id}."]
        return [by_path, f"or with {by_id}"]


@contextmanager
def _saying_if_slow(text: str | None) -> Iterator[None]:
    timer = threading.Timer(_SLOW_SAVE_SECONDS, announce, [text])
    if text is not None:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
