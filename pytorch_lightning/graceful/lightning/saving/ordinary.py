"""Adds the run's snapshot to the checkpoints that Lightning, or the user's hook, saves anyway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ...base.console import warn
from ...state.component import SaveRequest
from .keeper import RunKeeper

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import ModelCheckpoint

_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class OrdinarySaves:
    def __init__(self, keeper: RunKeeper, is_followed: Callable[[], bool]) -> None:
        self._keeper, self._run, self._trainer, self._is_followed = keeper, keeper.run, keeper.run.trainer, is_followed
        self._saver: ModelCheckpoint | None = None
        self._saving: tuple[str, str | None] | None = None

    @contextmanager
    def saving_by(self, checkpointer: "ModelCheckpoint") -> Iterator[None]:
        self._saver = checkpointer
        try:
            yield
        finally:
            self._saver = None

    @contextmanager
    def saving_to(self, path: object) -> Iterator[None]:
        self._saving = str(path), self._run.host.current_hook
        try:
            yield
        finally:
            self._saving = None

    def dump_checkpoint(self, is_weights_only: bool, original: Callable[[], dict[str, object]]) -> dict[str, object]:
        saving, self._saving = self._saving, None
        checkpoint = original()
        settings, trainer = self._run.settings, self._trainer
        if (
            saving is None
            or is_weights_only
            or not (settings.exact_resume and self._is_followed() and self._keeper.has_progress)
        ):
            return checkpoint
        path, hook = saving
        # Only there do we know that all ranks save, and what the rest of the hook is.
        is_regular = self._saver is not None and hook in _SAVING_HOOKS and not trainer.interrupted
        why = (
            "it was saved on an exception"
            if trainer.interrupted
            else f"it was saved in the middle of {hook or 'a step'}"
        )
        saver = self._saver.state_key if self._saver is not None and is_regular else None
        request = SaveRequest(
            is_ordinary=True,
            is_ending=False,
            is_on_all_ranks=is_regular,
            timeout=settings.worker_waits.for_state,
            path=path,
            saver=saver,
            notes=[] if is_regular else [why],
        )
        try:
            self._add_snapshot(checkpoint, request, hook)
        except Exception as error:
            warn(f"A resume from {path} is not exact: the run's state could not be added to it ({error!r}).")
        return checkpoint

    def _add_snapshot(self, checkpoint: dict[str, object], request: SaveRequest, hook: str | None) -> None:
        """Rank 0 writes the file even if another rank has died, and without an entry it would belong to no run."""
        add = partial(
            self._keeper.add_snapshot, checkpoint, "ordinary" if self._saver is not None else "hook", hook=hook
        )
        try:
            add(request)
        except Exception:
            if not request.is_on_all_ranks or self._trainer.world_size == 1:
                raise
            add(replace(request, is_on_all_ranks=False, notes=["the other ranks' state could not be added to it"]))
