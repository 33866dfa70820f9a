"""Keeps the run's folder up to date, and removes the files that later ones replace. None of it can fail a run."""

import os
import time
from dataclasses import replace

from ...base.hydra import current_hydra_job
from ...base.log import debug, swallowing
from ...storage import finished, markers
from ...storage.catalog import progress
from ...storage.header import Header
from ...storage.liveness import SignOfLife, this_kernel
from ...storage.locations import canonical
from ...storage.log_position import LogPosition, public_positions
from ...storage.plan import FitKind, ResumePlan
from ...storage.records import RunRecord, RunState, StateDirectory
from ...storage.retention import Retention
from ..internals.checkpointing import TrainerFiles
from ..internals.loggers.continuing import begin_logs, end_logs, log_roots, rewind_logs
from ..resuming.identity import command_line
from ..run import Run


class RunJournal:
    """Only rank 0 has a record. On the others, each method does nothing."""

    def __init__(self, run: Run, files: TrainerFiles, state: StateDirectory) -> None:
        self._run, self._trainer, self._files, self._state = run, run.trainer, files, state
        self._retention = Retention()
        self._record: RunRecord | None = None
        self._sign_of_life: SignOfLife | None = None
        self.furthest: str | None = None
        """The checkpoint that this run would now be continued from."""
        self.is_latest_save_finite = True

    def begin(self, plan: ResumePlan, named: str | None) -> None:
        """``named`` is the file that the user has named."""
        named_files = [named] if named else []
        is_continued = plan.kind is FitKind.CONTINUATION and plan.header is not None
        if is_continued and plan.record is not None:
            named_files += plan.record.named_files
        self._retention = Retention(plan.own_files, named_files, plan.header if is_continued else None)
        if not self._trainer.is_global_zero:
            return
        if is_continued and plan.header is not None:
            self.furthest = plan.path
            with swallowing("take over the run's record"):
                self._continue(plan, plan.header)
        elif plan.record is not None and named:
            with swallowing("tell the file's run that it is named"):
                self._protect(plan.record, named)

    def _continue(self, plan: ResumePlan, header: Header) -> None:
        old = plan.record or self._new_record(header, [os.path.dirname(str(plan.path))])
        self._record = replace(old, header=header, reason=None, step=header["step"])
        self._write()
        if header["format_2_directory"] is not None:
            markers.remove_unfinished(os.path.dirname(str(plan.path)), header["run"])

    def _protect(self, record: RunRecord, path: str) -> None:
        folder = self._state.folder(record.id)
        if canonical(path) not in record.named_files and not folder.is_alive(record, may_wait=False):
            folder.write_record(replace(record, named_files=[*record.named_files, path]))

    def _new_record(self, header: Header, directories: list[str]) -> RunRecord:
        return RunRecord(
            header=header,
            script=os.path.basename(command_line()[0]) or "notebook",
            directories=list(map(canonical, directories)),
            log_roots=log_roots(self._trainer),
            is_under_hydra=current_hydra_job() is not None,
        )

    def is_named(self, path: str) -> bool:
        return self._retention.is_named(path)

    def open(self, header: Header) -> None:
        """Before a save: without a record, a file at the run's limit would pass for a finished run's."""
        if self._record is None and self._trainer.is_global_zero:
            with swallowing("make the run's record"):
                self._record = self._new_record(header, self._files.directories())
                self._record = replace(self._record, logs=begin_logs(self._trainer, {}))
                self._write()

    def rewind_logs(self, positions: list[LogPosition]) -> None:
        """In a continuation, once the loggers have begun and the checkpoint callbacks know their directories."""
        history = rewind_logs(self._trainer, positions, self._record.logs if self._record else {})
        if self._record is not None:
            with swallowing("note the run's directories and logs"):
                directories, roots = list(map(canonical, self._files.directories())), log_roots(self._trainer)
                self._record = replace(self._record, logs=history, directories=directories, log_roots=roots)
                self._write()

    def store_state(self, header: Header, content: bytes) -> None:
        self._retention.add_state(header)
        self._store(header["serial"], content)

    def _store(self, name: int | str, content: bytes) -> None:
        if self._record is not None:
            with swallowing("keep the state in the run's folder"):
                self._claim(self._record)
                self._state.folder(self._record.id).write_state(name, content)

    def note_saved(self, path: str, header: Header) -> None:
        """Once the file is whole, or its writer will remove files only after it is."""
        if (record := self._record) is None:
            return
        if header["occasion"] != "hook" and (self.furthest is None or progress(header) >= progress(record.header)):
            self.furthest, record = path, replace(record, header=header)
        replaced = self._retention.add_file(path, header, self.furthest)
        self.is_latest_save_finite = header["is_finite"]
        self._record = replace(record, step=header["step"], serial=header["serial"])
        with swallowing("update the run's record"):
            self._write()
            self._state.folder(record.id).remove_states(but=self._retention.needed_states)
        self._remove(replaced)

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            debug(f"Removing {path}, which is no longer needed.")
            with swallowing(f"remove {path}"):
                self._trainer.strategy.remove_checkpoint(path)

    def finish(self, header: Header, final_state: bytes | None) -> None:
        """The run has reached its end. ``final_state`` is given if its furthest file has its final weights."""
        if not self._trainer.is_global_zero:
            return
        self._remove(self._retention.finish())
        with swallowing("close the run's record"):
            record = self._record or self._new_record(header, self._files.directories())
            record = replace(record, step=header["step"], own_files=self._retention.own_files)
            self._record = replace(record, is_furthest_final=final_state is not None)
            # First of all, so that no failure below leaves the run unfinished.
            if self._sign_of_life is not None:
                with swallowing("note that the run has finished"):
                    self._write("finished")
            self._keep_or_remove(self._record, final_state)
        self._release()

    def _keep_or_remove(self, record: RunRecord, final_state: bytes | None) -> None:
        folder, records = self._state.folder(record.id), self._state.records()
        if self._run.settings.auto_resume or finished.must_stay(record, records):
            self._write("finished")
            folder.remove_states(but=())
            if final_state is not None:
                self._store("final", final_state)
            finished.prune(self._state, records)
        elif folder.path.exists():
            self._release()
            folder.remove()

    def leave(self, state: RunState, reason: str | None) -> None:
        """At the very end of a call that has not finished its run."""
        if self._record is not None:
            with swallowing("note how the run has ended"):
                step = int(self._trainer.global_step) or self._record.step
                self._record = replace(self._record, reason=reason, step=step)
                self._record = replace(self._record, logs=end_logs(self._trainer, self._record.logs))
                self._write(state)
        self._release()

    def _claim(self, record: RunRecord) -> None:
        if self._sign_of_life is None:
            self._sign_of_life = self._state.folder(record.id).claim()

    def _write(self, state: RunState = "running") -> None:
        assert self._record is not None
        self._claim(self._record)
        header, retention = self._record.header.copy(), self._retention
        header["logs"], header["settings"] = public_positions(header["logs"]), {}
        record = replace(self._record, header=header, state=state, updated_at=time.time(), kernel=this_kernel())
        record = replace(
            record, furthest=self.furthest, own_files=retention.own_files, named_files=retention.named_files
        )
        self._state.folder(record.id).write_record(record)

    def _release(self) -> None:
        sign_of_life, self._sign_of_life, self._record = self._sign_of_life, None, None
        if sign_of_life is not None:
            with swallowing("release the run's lock"):
                sign_of_life.end()
