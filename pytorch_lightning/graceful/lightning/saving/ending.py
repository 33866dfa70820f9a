"""Closes a run's record when its ``fit`` ends, and keeps what a script's next life needs to skip a finished fit."""

import os
from typing import cast

import torch
from fsspec.core import url_to_fs

from ...base.console import announce
from ...base.log import swallowing
from ...base.report import Report
from ...state import generators
from ...state.values import dumps, loads
from ...storage.plan import FitKind, ResumePlan
from ...storage.records import StateDirectory
from ..resuming.introduction import is_pruning
from . import weights
from .progress import FitProgress
from .writer import CheckpointWriter


class RunEnding:
    def __init__(self, writer: CheckpointWriter, progress: FitProgress) -> None:
        self._writer, self._progress, self._journal, self._trainer = (
            writer,
            progress,
            writer.journal,
            writer.run.trainer,
        )
        self._saved_weights: list[int] | None = None

    def note_ordinary_save(self) -> None:
        if self._writer.run.settings.auto_resume and self._trainer.is_global_zero:
            with swallowing("note which weights were saved"):
                self._saved_weights = self._checksums() if self._progress.is_at_limit else None

    def _checksums(self) -> list[int]:
        return [self._writer.run.host.loops.batches_done, *weights.checksums(self._trainer.lightning_module)]

    def after_training(self, plan: ResumePlan) -> None:
        """The fit loop has returned."""
        self._progress.end()
        if self._progress.is_at_lowered_limit:
            announce("This run was begun with a higher limit, so it stays unfinished.")
        elif not self._progress.is_out_of_time and plan.kind is not FitKind.FINISHED_BEFORE:
            self._finish()
            if plan.kind is FitKind.CONTINUATION:
                with swallowing("remove the report of the run's last stop"):
                    self._remove_report()

    def _remove_report(self) -> None:
        logger = self._trainer.logger
        if self._trainer.is_global_zero and logger is not None and (directory := logger.log_dir or logger.save_dir):
            fs, path = url_to_fs(os.path.join(directory, "shutdown.yaml"))
            if fs.exists(path):
                fs.rm_file(path)

    def _finish(self) -> None:
        with swallowing("finish the run"):
            self._journal.finish(self._writer.headers.make("ordinary"), self._final_state())

    def _final_state(self) -> bytes | None:
        """What a script may go on with after ``fit``, apart from the checkpoint."""
        if (saved := self._saved_weights) is None:
            return None
        with swallowing("keep the finished fit's results"):
            if saved == self._checksums():  # `on_train_end` may have changed them, as averaging does
                metrics = {
                    name: torch.as_tensor(value).detach().cpu()
                    for name, value in self._trainer.callback_metrics.items()
                }
                return dumps((metrics, generators.global_states()))
        return None

    def after_call(self, report: Report | None, error: BaseException | None) -> None:
        if is_pruning(error):
            self._finish()
        elif report is not None and report.reason in ("failed", "stalled"):
            self._journal.leave("failed", type(error).__name__)
        else:
            self._journal.leave("stopped", (report and report.signal) or ("limit" if error is None else None))


def restore_finished_fit(writer: CheckpointWriter, state: StateDirectory, plan: ResumePlan) -> None:
    """In the place of its training: its last logged values, and the generators as it had left them."""
    trainer, content = writer.run.trainer, None
    if trainer.is_global_zero and plan.record is not None:
        with swallowing("read the finished fit's results"):
            content = state.folder(plan.record.id).read_state("final")
    if (content := trainer.strategy.broadcast(content)) is not None:
        with swallowing("restore the finished fit's results"):
            metrics, states = cast("tuple[dict[str, torch.Tensor], generators.Globals]", loads(content))
            trainer.callback_metrics.update(metrics)
            if trainer.is_global_zero:
                generators.set_global_states(states)
