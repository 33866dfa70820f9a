"""Takes one Trainer call from its ``ckpt_path`` to the start of its loops. The methods are in Lightning's order."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

from ...base.log import swallowing
from ...storage.plan import FitKind, ResumePlan
from ...storage.records import StateDirectory
from ..saving.ending import restore_finished_fit
from ..saving.progress import FitProgress
from ..saving.writer import CheckpointWriter
from .introduction import identity_of, is_rehearsal
from .loading import Loading
from .overruled import ScriptSettings
from .planning import Planner, Wish
from .resume import Resume


class FitStart:
    def __init__(
        self, writer: CheckpointWriter, progress: FitProgress, settings: ScriptSettings, state: StateDirectory
    ) -> None:
        self._writer, self._progress, self._settings, self._state = writer, progress, settings, state
        self._run, self._trainer, self._files = writer.run, writer.run.trainer, writer.files
        self._identity = identity_of(self._trainer)
        self._planner = Planner(self._run, self._files, state, self._identity)
        self._wish: Wish | None = None
        self._has_loaded = False
        self._resume: Resume | None = None
        self.loading = Loading(self._run, self._files, ResumePlan(), self._identity)

    @property
    def plan(self) -> ResumePlan:
        return self.loading.plan

    @property
    def _is_own_load(self) -> bool:
        """The Tuner, and hooks, restore checkpoints too."""
        return (
            self._trainer.state.fn == "fit"
            and self._run.host.current_hook is None
            and not self._run.safe_points.is_tuning
        )

    def parse_ckpt_path(self, path: object, ask_lightning: Callable[[], object]) -> object:
        if path is not None and path != "last":
            named = ask_lightning()  # it knows "best", "hpc" and registries
            self._wish = Wish(path=str(named)) if isinstance(named, str | os.PathLike) else Wish()
            return named
        self._wish = Wish(is_last=path == "last", ask_lightning=cast("Callable[[], str | None]", ask_lightning))
        if self._trainer.state.fn == "fit":
            return None
        return self._planner.for_evaluation(self._wish) if path == "last" else ask_lightning()

    def make_plan(self) -> None:
        if self._trainer.state.fn != "fit":
            return
        wish = self._wish or Wish(path=self._files.path_set_by_user)
        plan = self._planner.for_fit(wish)
        self.loading = Loading(self._run, self._files, plan, self._identity)
        self.loading.prepare(self._state)
        self._progress.set_limits(plan.header["limits"] if plan.header and plan.kind is FitKind.CONTINUATION else [])
        self._writer.headers.begin(plan, self._identity)
        self._writer.journal.begin(plan, wish.path)

    def load(self, path: object, original: Callable[[object], None]) -> None:
        """Wraps Lightning's reading of the checkpoint."""
        if self._has_loaded or not self._is_own_load:
            return original(path)
        self._has_loaded = True
        with swallowing("note how the script starts"):
            self._settings.read_callbacks()
            self._writer.follower.before_loading()
        original(path if self.plan.path in (None, str(path)) else self.plan.path)
        checkpoint, _ = self._files.loaded()
        if checkpoint:
            self._resume = self.loading.read(checkpoint, self._writer.follower)
        return None

    def restore_modules(self, original: Callable[[], None]) -> None:
        original()
        if self._resume is not None and self._is_own_load:
            self._resume.after_loading()

    @contextmanager
    def searching(self) -> Iterator[None]:
        """A finder's search in ``on_fit_start`` falls into the middle of the loading."""
        if self._files.loaded()[0]:
            with swallowing("read the script's rates"):
                self._settings.read_optimizers()
        with self._files.keeping_loaded():
            yield

    def restore_training(self, original: Callable[[], None]) -> None:
        if not self._is_own_load:
            return original()
        with swallowing("read the script's rates"):
            self._settings.read_optimizers()
        original()
        if self._files.loaded()[0] and self.plan.kind is not FitKind.FINISHED_BEFORE:
            with swallowing("compare the script's rates with the checkpoint's"):
                header = self.loading.header
                if line := self._settings.compare(header["settings"] if header else {}):
                    self.loading.say(line)
        return None

    def take_resume(self) -> Resume | None:
        """As the fit loop begins. None if there is nothing to resume, or Lightning's own resume has to serve."""
        resume, self._resume, loading = self._resume, None, self.loading
        is_later_fit = self._identity is not None and self._identity["ordinal"] > 0
        if is_later_fit and self._run.settings.auto_resume and not self.is_idle:
            with swallowing("note that a later fit has begun"):  # so that the next life skips the earlier ones
                self._writer.journal.open(self._writer.headers.make("ordinary"))
        if resume is None:
            return None
        if (obstacle := resume.obstacle(loading.header, loading.is_from_unfinished_run)) is not None:
            loading.leave_to_lightning(obstacle)
            resume.abandon()
            return None
        resume.enter_fit_loop(loading.header and loading.header["world_size"])
        return resume

    @property
    def is_idle(self) -> bool:
        """Whether this call is no life of any run."""
        return self.plan.kind is FitKind.FINISHED_BEFORE or is_rehearsal(self._trainer)

    def skip_training(self) -> None:
        restore_finished_fit(self._writer, self._state, self.plan)

    def may_remove(self, path: str, ask_lightning: Callable[[], bool]) -> bool:
        """Lightning spares the file that it resumed from, which a run that never stopped would have replaced."""
        if self._writer.journal.is_named(path):
            return False
        is_replaced = self.plan.kind is FitKind.CONTINUATION and self._writer.journal.is_latest_save_finite
        with self._files.as_if_not_resumed() if is_replaced else nullcontext():
            return ask_lightning()
