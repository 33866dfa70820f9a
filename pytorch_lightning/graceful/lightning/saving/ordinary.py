"""Adds the run's snapshot to the checkpoints that Lightning, or the user's hook, saves anyway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ...base.console import warn
from ...base.errors import RankFailedError
from ...base.log import debug, note_swallowed
from ...state.component import SaveRequest
from ...storage.header import Header, Occasion
from .writer import Checkpoint, CheckpointWriter, RankShare

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import ModelCheckpoint

_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class OrdinarySaves:
    def __init__(self, writer: CheckpointWriter, has_state: Callable[[], bool], on_saved: Callable[[], None]) -> None:
        self._writer, self._run, self._trainer = writer, writer.run, writer.run.trainer
        self._has_state, self._on_saved = has_state, on_saved
        self._saver: ModelCheckpoint | None = None
        self._path: str | None = None
        self._hook: str | None = None
        self._header: Header | None = None

    @contextmanager
    def saving_by(self, checkpointer: "ModelCheckpoint") -> Iterator[None]:
        self._saver = checkpointer
        try:
            yield
        finally:
            self._saver = None

    @contextmanager
    def saving_to(self, path: object) -> Iterator[None]:
        self._path, self._hook, self._header = str(path), self._run.host.current_hook, None
        try:
            yield
        finally:
            self._path = None
        if self._header is not None:
            self._writer.journal.note_saved(str(path), self._header)
            if self._header["occasion"] == "ordinary":
                self._on_saved()

    def dump_checkpoint(self, original: Callable[[], Checkpoint], *, is_weights_only: bool) -> Checkpoint:
        path, hook, self._path = self._path, self._hook, None
        checkpoint = original()
        if path is None or is_weights_only or not (self._run.settings.exact_resume and self._has_state()):
            return checkpoint
        request = self._request(path, hook)
        is_resumed_from = self._saver is not None or (
            self._trainer.interrupted and self._writer.files.resumes_by_itself
        )
        occasion: Occasion = "ordinary" if is_resumed_from else "hook"
        try:
            request, shares = self._shares(checkpoint, request, hook)
            self._header = self._writer.add_entry(checkpoint, occasion, request, shares)
        except Exception as error:
            note_swallowed(error, f"add the run's state to {path}")
            warn(f"A resume from {path} is not exact: the run's state could not be added to it ({error!r}).")
        return checkpoint

    def _request(self, path: str, hook: str | None) -> SaveRequest:
        timeout = self._run.settings.worker_waits.for_state
        request = SaveRequest(is_ordinary=True, is_ending=False, is_on_all_ranks=False, timeout=timeout, path=path)
        if self._trainer.interrupted:
            return replace(request, notes=["it was saved on an exception"])
        if self._saver is None or hook not in _SAVING_HOOKS:
            return replace(request, notes=[f"it was saved in the middle of {hook or 'a step'}"])
        # Only here do we know that all ranks save, and what the rest of the hook is.
        return replace(request, is_on_all_ranks=True, saver=self._saver.state_key)

    def _shares(
        self, checkpoint: Checkpoint, request: SaveRequest, hook: str | None
    ) -> tuple[SaveRequest, list[RankShare]]:
        """Rank 0 writes the file even if another rank has died, and without an entry it would belong to no run."""
        try:
            return request, self._writer.collect(checkpoint, request, hook)
        except RankFailedError as error:  # the barrier after the write raises again
            debug("A rank has failed during a save.", error)
        except Exception as error:
            if not request.is_on_all_ranks or self._trainer.world_size == 1:
                raise
            note_swallowed(error, "collect the ranks' state")
        alone = replace(request, is_on_all_ranks=False, notes=["the other ranks' state could not be added to it"])
        return alone, self._writer.collect(checkpoint, alone, hook)
