"""Saves the stop checkpoint of a ``fit``, and steers a resumed ``fit`` through Lightning's loops."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from ..stopping.console import announce
from ..stopping.report import NamedStep
from ..stopping.run import Run
from ..torch_internals.workers import is_loader_worker
from . import stop_files, stored
from .bookmarks import Bookmarks, Place
from .data import Data
from .restore import Restore, gather, warn_inexact


class StopKeeper:
    """Each method that takes ``original`` wraps the seam that ``patching.seams`` lists it for."""

    can_stop_within_accumulation = awaits_step = False

    def __init__(self, run: Run) -> None:
        self.run = run
        self.trainer = run.trainer
        self.checkpoint: str | None = None
        self._data = Data(run)
        self._bookmarks = Bookmarks(run, self._data)
        self._restore: Restore | None = None
        self._source: str | None = None
        self._has_finished = False
        self._must_start_loaders = False
        self._batches_to_exceed = 0

    # Saving

    def saving_steps(self, error: BaseException) -> Iterator[NamedStep]:
        if not self.run.has_stopped_safely or self._has_finished or not self._saves():
            return
        if self.has_progress:
            yield "save stop checkpoint", self._save_stop_checkpoint
        else:
            self.checkpoint = self._source

    @property
    def will_save(self) -> bool:
        return self.trainer.state.fn == "fit" and self._saves()

    def _saves(self) -> bool:
        return self.run.settings.checkpoint and not self.trainer.fast_dev_run and self._checkpointer() is not None

    @property
    def has_progress(self) -> bool:
        batches = self.trainer.fit_loop.epoch_loop.batch_progress.total.ready
        return self._bookmarks.is_placed and self._restore is None and batches > self._batches_to_exceed

    def _checkpointer(self) -> Any:
        # Any other checkpoint callback keeps Lightning from adding its default ModelCheckpoint.
        others = [callback for callback in self.trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)]
        return next(iter(self.run.lightning.callbacks(self.trainer, "ModelCheckpoint") + others), None)

    def _directory(self) -> str:
        checkpointer = self._checkpointer()
        return str(checkpointer.dirpath or checkpointer._ModelCheckpoint__resolve_ckpt_dir(self.trainer))

    def _save_stop_checkpoint(self) -> None:
        trainer, path = self.trainer, ""
        if trainer.is_global_zero:
            path = stop_files.free_path(self._directory(), trainer.current_epoch, trainer.global_step)
        path = trainer.strategy.broadcast(path)
        self.save(path)
        announce(f"Saved {path}\nResume with: trainer.fit(..., ckpt_path={path!r})")
        if self._source is not None and trainer.is_global_zero:
            stop_files.remove_superseded(trainer.strategy, self._source, path)

    def save(self, path: str) -> None:
        trainer = self.trainer
        # Under DeepSpeed a rank may write, and later read, a file of its own.
        is_for_all = isinstance(trainer.strategy, self.run.lightning.get(".strategies:DeepSpeedStrategy"))
        ranks = [] if self._has_finished else gather(trainer, self._bookmarks.save(), is_for_all)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        if ranks:
            checkpoint[stored.KEY] = stored.pack(ranks)
        try:
            trainer.strategy.save_checkpoint(checkpoint, path)
        finally:
            _finish_writing(trainer.strategy.checkpoint_io)
        trainer.strategy.barrier("stop checkpoint")
        self.checkpoint = path

    # Loading

    def parse_ckpt_path(self, original: Callable[..., Any], connector: Any, fn: Any, path: Any, **kwargs: Any) -> Any:
        if self._checkpointer() is None or path not in ("last", None):
            return original(connector, fn, path, **kwargs)
        if path is None:  # Lightning may pick one by itself: SLURM's, or that of an OnExceptionCheckpoint
            found = original(connector, fn, path, **kwargs)
            return (found and fn == "fit" and stop_files.newest_stop(self.trainer, self._directory(), found)) or found
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no last checkpoint, which may be untrue
            found = original(connector, fn, path, **kwargs)
        stop = stop_files.newest_stop(self.trainer, self._directory(), found)
        return stop or found or original(connector, fn, path, **kwargs)

    def resume_start(self, original: Callable[..., None], connector: Any, *args: Any, **kwargs: Any) -> None:
        original(connector, *args, **kwargs)
        self._restore = None
        if stored.KEY in connector._loaded_checkpoint and self.trainer.state.fn == "fit":
            path = str(connector._ckpt_path)
            try:
                ranks = stored.unpack(connector._loaded_checkpoint[stored.KEY])
            except stored.UnusableState as reason:
                if self.trainer.is_global_zero:
                    warn_inexact(path, [str(reason)])
            else:
                self._restore, self._source = Restore(self.run, self._data, path, ranks), path
        self._data.is_dormant = self._restore is not None

    # The loops

    def follows(self) -> bool:
        """A run that can neither save nor has resumed pays nothing for bookmarks."""
        return self.trainer.state.fn == "fit" and (self._source is not None or self._saves())

    def _before(self, place: Place) -> AbstractContextManager[None]:
        return self._bookmarks.before(place) if self.follows() and not self.run.is_tuning else nullcontext()

    def run_fit_loop(self, original: Callable[..., None], loop: Any) -> None:
        if self.run.is_tuning:
            return original(loop)
        self._bookmarks.begin()
        if self._restore is not None:
            self._restore.enter_fit_loop()
        else:  # until a batch is done, Lightning may still be finding its way from an ordinary checkpoint
            self._batches_to_exceed = loop.epoch_loop.batch_progress.total.ready
        original(loop)
        self._has_finished = True
        if self._source is not None and self.trainer.is_global_zero:
            with suppress(OSError):  # a read-only source is no reason to fail a finished run
                stop_files.mark_as_passed(self._source)
        return None

    def is_fit_done(self, original: Callable[..., bool], loop: Any) -> bool:
        """The last step is not the end of the work, if its validation was cut short."""
        if self._restore is not None and self._restore.place == "validation" and not self.run.is_tuning:
            return False
        return original(loop)

    def start_epoch(self, original: Callable[..., None], loop: Any) -> None:
        if self._restore is not None and not self.run.is_tuning:
            if self._restore.place != "epoch":
                return self._restore.reenter_epoch()
            self._restore.before_epoch()
            self._restore, self._must_start_loaders = None, True
        with self._before("epoch"):
            return original(loop)

    def start_loaders(self, original: Callable[..., None], loop: Any, fetcher: Any) -> None:
        def start() -> None:
            # For the first epoch Lightning has called `iter` already, but the loaders were dormant then.
            if self._must_start_loaders and self.trainer.current_epoch == 0:
                iter(fetcher)
            self._must_start_loaders = False
            original(loop, fetcher)

        restore = None if self.run.is_tuning else self._restore
        if restore is not None:
            self._must_start_loaders = True
            restore.within_epoch(start)
            self._restore, self._bookmarks.is_placed = None, True
        if restore is None or restore.place == "loaders":
            with self._before("loaders"):
                start()
        elif restore.place == "validation":
            loop.on_advance_end(fetcher)

    def run_evaluation(self, original: Callable[..., Any], loop: Any) -> Any:
        if not self.trainer.validating or not self.run.is_between_hooks:
            return original(loop)
        with self._before("validation"):
            return original(loop)

    # The loaders

    def iterate(self, original: Callable[..., Any], combined: Any) -> Any:
        if not self.follows():
            return original(combined)
        return self._data.iterate(combined, lambda: original(combined))

    def build_iterator(self, original: Callable[..., None], iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        self._data.opening.adopt(iterator, loader)

    def reset_iterator(
        self, original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False
    ) -> None:
        original(iterator, loader, first_iter)
        if not first_iter and hasattr(iterator, "_graceful_worker_states"):
            iterator._graceful_worker_states.passes += 1

    def start_process(self, original: Callable[..., None], process: Any) -> None:
        if is_loader_worker(process):
            self._data.opening.equip(process)
        original(process)


def _finish_writing(checkpoint_io: Any) -> None:
    """AsyncCheckpointIO writes on one background thread, and keeps its error for later."""
    if (executor := getattr(checkpoint_io, "_executor", None)) is not None:
        executor.submit(int).result()
        error, checkpoint_io._error = getattr(checkpoint_io, "_error", None), None
        if error is not None:
            raise error
