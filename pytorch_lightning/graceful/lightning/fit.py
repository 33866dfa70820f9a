"""The parts that follow, save and resume one Trainer call. ``app/patches/resume.py`` leads Lightning's calls here."""

from ..base.log import swallowing
from ..base.report import last_report
from ..storage.records import StateDirectory
from .following.follower import Follower
from .internals.checkpointing import TrainerFiles
from .loop_driver import LoopDriver
from .resuming.overruled import ScriptSettings
from .resuming.start import FitStart
from .run import Run
from .saving.ending import RunEnding
from .saving.errors import ErrorSaver
from .saving.headers import Headers
from .saving.journal import RunJournal
from .saving.ordinary import OrdinarySaves
from .saving.progress import FitProgress
from .saving.stops import StopSaver
from .saving.writer import CheckpointWriter


class Fit:
    """Also built for ``validate``, ``test`` and ``predict``, where it only looks for ``"last"``."""

    def __init__(self, run: Run, *, is_exact: bool) -> None:
        self.run, self.trainer = run, run.trainer
        files, state = TrainerFiles(run.host), StateDirectory(run.settings.state_dir)
        self.progress, settings = FitProgress(run), ScriptSettings(run.trainer)
        self.follower = Follower(run, is_exact=is_exact)
        headers = Headers(run, files, self.progress, settings.in_force)
        self.writer = CheckpointWriter(run, files, self.follower, headers, RunJournal(run, files, state))
        self.errors = ErrorSaver(self.writer, self.progress, state)
        self.stops = StopSaver(self.writer, self.progress, self.errors)
        self.start = FitStart(self.writer, self.progress, settings, state)
        self._ending = RunEnding(self.writer, self.progress)
        self.loops = LoopDriver(self.writer, self.progress, self.start, self.stops, self._ending)
        self.saves = OrdinarySaves(self.writer, self._has_state, self._ending.note_ordinary_save)

    def _has_state(self) -> bool:
        return self.loops.is_training_for_real and self.progress.has_progress

    def close(self, error: BaseException | None) -> None:
        """After the call, and its shutdown if it had one."""
        self.errors.points.release()
        if self.trainer.state.fn == "fit":
            self._ending.after_call(last_report(self.trainer), error)
            if self.trainer.interrupted:
                with swallowing("remember what the unfinished fit has changed"):
                    self.follower.leave_unfinished()
