"""Writes a run's own checkpoints, adds its snapshot to Lightning's, and clears away what is superseded."""

import os
import shlex
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from ...base.console import announce
from ...base.report import NamedStep
from ...control.run import Run
from ...state.component import SaveRequest
from ...state.generators import undisturbed
from ...storage import markers, slurm
from ...storage.catalog import OUR_NAME, free_path, is_same_place
from ...storage.header import FORMAT, KEY, Header, Occasion
from ...storage.identity import Identity, identify
from ..following.follower import Follower
from ..internals.checkpointing import TrainerFiles
from ..internals.loggers.continuing import log_positions

ORDINAL = "_graceful_ordinal"
_SLOW_SAVE = 1.0


class RunKeeper:
    def __init__(self, run: Run) -> None:
        self.run, self._trainer = run, run.trainer
        self.files = TrainerFiles(run.host)
        self.follower = Follower(run)
        self.checkpoint: str | None = None
        self.source: str | None = None
        """The checkpoint that this life began with."""
        self.is_placed = False
        """Whether the loops have got far enough that a snapshot says where they are."""
        self.batches_at_start = 0
        self.has_ended = False
        self.is_late = False
        """A time limit has ended the run, and its stop checkpoint is saved."""
        self._id, self._serial = uuid.uuid4().hex[:12], 0
        self._seed = os.environ.get("PL_GLOBAL_SEED")
        self._our_files: list[str] = []
        self._marked: str | None = None
        self._predecessor: str | None = None
        self._has_warned_of_autosave = False
        self._submitit_signal = slurm.submitit_signal()
        if self._submitit_signal is not None:
            run.listener.defer(self._submitit_signal)

    @cached_property
    def identity(self) -> Identity:
        """Read before ``setup``, which may change hyperparameters."""
        module, data = self._trainer.lightning_module, self.run.host.datamodule
        hyperparameters = {f"data.{name}": value for name, value in getattr(data, "hparams", {}).items()}
        hyperparameters |= module.hparams if isinstance(module.hparams, Mapping) else vars(module.hparams)
        return identify(type(module), hyperparameters, getattr(self._trainer, ORDINAL, 0), self.run.settings.run_id)

    def continue_run(self, header: Header, our_files: list[str], directory: str | None) -> None:
        self._id, self._serial, self._our_files = header["run"], header["serial"] + 100, list(our_files)
        self._mark_unfinished(directory)

    def branch_off(self, source: str, header: Header | None) -> None:
        """A run from a named checkpoint is a new one. In the same directory, it takes the old one's place."""
        if self._trainer.is_global_zero and is_same_place(os.path.dirname(source), self.files.directory()):
            self._our_files = [source] if OUR_NAME.fullmatch(os.path.basename(source)) else []
            self._predecessor = None if header is None else header["run"]

    # What the stop layer asks

    @property
    def will_save(self) -> bool:
        settings, trainer = self.run.settings, self._trainer
        has_somewhere = self.files.has_checkpointer or settings.autosave is not None or settings.auto_resume
        return bool(
            trainer.state.fn == "fit" and settings.checkpoint and has_somewhere and not self.run.host.is_dev_run
        )

    @property
    def can_stop_within_accumulation(self) -> bool:
        return self.follower.parts.gradients.can_save_within_accumulation

    @property
    def awaits_step(self) -> bool:
        return self.follower.parts.gradients.awaits_step

    @property
    def has_progress(self) -> bool:
        return self.is_placed and not self.has_ended and self.run.host.loops.batches_done > self.batches_at_start

    def saving_steps(self, error: BaseException) -> Iterator[NamedStep]:
        can_save = self.run.safe_points.has_stopped and self.has_progress and not self.is_late
        signal = self.run.request.signal
        if signal is not None and signal in (self._submitit_signal, self.run.host.requeue_signal):
            if can_save:
                yield "save requeue checkpoint", partial(self.save_and_say, "requeue")
                if self.checkpoint is None:
                    return  # the job would come back only to repeat its work, again and again
            # Before the hooks, which may take longer than the job has left.
            if signal == self._submitit_signal:
                yield "submitit's handler", self.run.listener.call_deferred
            elif self._trainer.is_global_zero and isinstance(error, SystemExit) and error is self.run.request.raised:
                yield "requeue job", slurm.requeue
        elif can_save and self.will_save:
            yield "save stop checkpoint", partial(self.save_and_say, "stop")
        elif self.run.safe_points.has_stopped and self.will_save and not (self.is_late or self.has_ended):
            self.checkpoint = self.source

    # Our own files

    def save_and_say(self, occasion: Occasion) -> None:
        self.follower.parts.data.undo_failed_fetch()
        with _saying_if_slow("Saving the checkpoint…" if self._trainer.is_global_zero else None):
            path = self._save(occasion, is_ending=self.run.safe_points.has_stopped)
        self._trainer.strategy.barrier("stop checkpoint")
        self.checkpoint = path
        announce(f"Saved {path}" + ("" if occasion == "requeue" else f"\n{self._how_to_resume(path)}"))
        self._supersede(path)

    def _how_to_resume(self, path: str) -> str:
        if self.run.settings.auto_resume:
            return "To resume, run the same command again."
        if self.files.is_run_by_cli:
            return f"Resume with: --ckpt_path {shlex.quote(path)}"
        return f"Resume with: trainer.fit(..., ckpt_path={path!r})"

    def _save(self, occasion: Occasion, is_ending: bool) -> str:
        trainer, path = self._trainer, ""
        if trainer.is_global_zero and occasion == "requeue":
            with slurm.reserved(self.files.requeue_path()) as path:
                return self._save_to(path, occasion, is_ending)
        if trainer.is_global_zero:
            prefix = "interrupted" if occasion == "stop" else "autosave"
            path = free_path(self.files.directory(), prefix, trainer.current_epoch, trainer.global_step)
        return self._save_to(path, occasion, is_ending)

    def _save_to(self, path: str, occasion: Occasion, is_ending: bool) -> str:
        trainer = self._trainer
        path = trainer.strategy.broadcast(path)
        # A run that goes on must not notice that the user's `state_dict` was called.
        with undisturbed(trainer.strategy.root_device):
            checkpoint = self.files.dump()
        timeout = self.run.settings.worker_waits.for_state
        self.add_snapshot(
            checkpoint,
            occasion,
            SaveRequest(is_ordinary=False, is_ending=is_ending, is_on_all_ranks=True, timeout=timeout, path=path),
        )
        self.files.write(checkpoint, path)
        return path

    def _supersede(self, path: str) -> None:
        """Requeue files stay, as in stock."""
        old = [each for each in self._our_files if OUR_NAME.fullmatch(os.path.basename(each)) and each != path]
        self._our_files = [*(each for each in self._our_files if each not in old), path]
        for each in old if self._trainer.is_global_zero else ():
            with suppress(OSError):
                self._trainer.strategy.remove_checkpoint(each)

    def autosave(self) -> None:
        path, failure = None, None
        try:
            path = self._save("autosave", is_ending=False)
        except Exception as error:
            failure = error
        if self._trainer.strategy.reduce_boolean_decision(failure is None) and path is not None:
            self._supersede(path)
        elif failure is not None and not self._has_warned_of_autosave:
            self._has_warned_of_autosave = True
            warnings.warn(f"An autosave failed ({type(failure).__name__}: {failure}). Training goes on.", stacklevel=1)
        self.run.note_progress()

    # Any checkpoint

    def add_snapshot(
        self, checkpoint: dict[str, object], occasion: Occasion, saving: SaveRequest, hook: str | None = None
    ) -> None:
        ranks = [self.follower.pack(checkpoint, saving, hook)["whole"]]
        if saving.is_on_all_ranks:
            ranks = self.files.gather(ranks[0], self.files.is_written_by_each_rank)
        self._serial += 1
        if ranks:
            checkpoint[KEY] = dict(format=FORMAT, header=self._header(occasion, saving), ranks=ranks)
        if occasion != "hook" or self.files.resumes_by_itself:
            self._mark_unfinished(self.files.directory() if occasion != "requeue" else None)

    def _header(self, occasion: Occasion, saving: SaveRequest) -> Header:
        trainer, loops = self._trainer, self.run.host.loops
        return Header(
            run=self._id,
            identity=self.identity,
            job=slurm.current_job(),
            names=self.files.names(),
            directory=os.path.dirname(saving.path),
            name=os.path.basename(saving.path),
            occasion=occasion,
            saved_at=time.time(),
            serial=self._serial,
            epoch=trainer.current_epoch,
            step=trainer.global_step,
            batches=loops.batches_done,
            world_size=trainer.world_size,
            seeds=[self._seed, os.environ.get("PL_GLOBAL_SEED")],
            marks_ordinary_files=self.run.settings.exact_resume,
            is_at_limit=loops.has_done_all or (loops.is_stopping and not self.run.host.is_time_up),
            is_cut_short=loops.is_cut_short,
            is_late=self.is_late,
            is_mid_step=bool(saving.notes),
            logs=log_positions(trainer),
        )

    def _mark_unfinished(self, directory: str | None) -> None:
        if self._trainer.is_global_zero and directory is not None and self._marked is None:
            self._marked = directory
            with suppress(Exception):  # the save that follows has the better error
                markers.mark_unfinished(directory, self._id)
                if self._predecessor is not None and not markers.is_alive(directory, self._predecessor):
                    markers.mark_finished(directory, self._predecessor)

    def finish(self) -> None:
        """The run has reached its end, so nothing is to continue it."""
        for path in self._our_files if self._trainer.is_global_zero else ():
            with suppress(OSError):  # a read-only directory is no reason to fail a finished run
                if os.path.basename(path).startswith("autosave"):
                    self._trainer.strategy.remove_checkpoint(path)
                else:
                    markers.mark_passed(path)
        if self._marked is not None:
            with suppress(OSError):
                markers.mark_finished(self._marked, self._id)

    def let_go(self) -> None:
        markers.release(self._id)


@contextmanager
def _saying_if_slow(text: str | None) -> Iterator[None]:
    timer = threading.Timer(_SLOW_SAVE, announce, [text])
    if text is not None:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
