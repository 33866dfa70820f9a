"""Knows where in its loops a ``fit`` is, and captures the state that belongs to that place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from ..stopping.run import Run
from . import metrics
from .data import Data
from .loaders import Later
from .model import capture_flags, save_model
from .randomness import Generators, global_generators, model_generators
from .stored import State

Place = Literal["epoch", "loaders", "batch", "validation"]
"""What comes next: an epoch, the start of that epoch's loaders, a training batch, or a validation."""

CHECKPOINTER_FIELDS = ("_last_global_step_saved", "_defer_save_until_validation")


@dataclass
class _Bookmark:
    place: Place
    random: bytes
    data: Later
    validation: State | None = None


def run_generators(trainer: Any) -> Generators:
    return global_generators() | model_generators(trainer.lightning_module, trainer.strategy.root_device)


class Bookmarks:
    """A stop can cut short a validation or the start of a loader. It then counts as a stop just before them."""

    def __init__(self, run: Run, data: Data) -> None:
        self._run = run
        self._trainer = run.trainer
        self._data = data
        self._epoch_loop = run.trainer.fit_loop.epoch_loop
        self._bookmark: _Bookmark | None = None
        self._initial_flags: State = {}
        self.is_placed = False

    def begin(self) -> None:
        self._generators = run_generators(self._trainer)
        self._initial_flags = capture_flags(self._trainer.lightning_module)

    @contextmanager
    def before(self, place: Place) -> Iterator[None]:
        """An exception leaves the bookmark where it is."""
        self._bookmark, self.is_placed = self._make(place), True
        yield
        self._bookmark = None

    def _make(self, place: Place) -> _Bookmark:
        is_within_epoch = place in ("batch", "validation") and not self._epoch_loop._num_ready_batches_reached()
        bookmark = _Bookmark(place, self._generators.capture(), self._data.bookmark(is_within_epoch))
        if place == "validation":
            loop = self._epoch_loop.val_loop
            bookmark.validation = {
                "metrics": metrics.capture_shared(self._trainer),
                "progress": loop.batch_progress.state_dict(),
                "seen": loop._seen_batches_per_dataloader.copy(),
                "has_run": loop._has_run,
            }
        return bookmark

    def save(self) -> State:
        """This rank's state. Its ``notes`` are the reasons why resuming from it will not be exact."""
        trainer, val_loop = self._trainer, self._epoch_loop.val_loop
        bookmark = self._bookmark or self._make("batch")
        notes: list[str] = []
        if bookmark.validation is not None:
            val_loop._results.reset()
            metrics.restore_shared(trainer, bookmark.validation["metrics"], notes)
            val_loop.batch_progress.load_state_dict(bookmark.validation["progress"])
            val_loop._seen_batches_per_dataloader = bookmark.validation["seen"]
            val_loop._has_run = bookmark.validation["has_run"]
        if any(pruning._make_pruning_permanent for pruning in self._run.lightning.callbacks(trainer, "ModelPruning")):
            notes.append("ModelPruning saves its masks as permanent")
        is_accumulating = bookmark.place != "epoch" and self._epoch_loop._should_accumulate()
        has_live_gradients = is_accumulating or not trainer.lightning_module.automatic_optimization
        return {
            "place": bookmark.place,
            "random": bookmark.random,
            "global_seed": os.environ.get("PL_GLOBAL_SEED"),
            "data": bookmark.data(notes),
            "metrics": metrics.storable(metrics.capture_shared(trainer), notes),
            "logged": metrics.save_logged(trainer, notes),
            "model": save_model(trainer, self._initial_flags, has_live_gradients),
            "should_stop": bool(trainer.should_stop),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "validation": {"seen": dict(val_loop._seen_batches_per_dataloader), "has_run": val_loop._has_run},
            "checkpointers": {
                callback.state_key: {
                    name: vars(callback)[name] for name in CHECKPOINTER_FIELDS if name in vars(callback)
                }
                for callback in self._run.lightning.callbacks(trainer, "ModelCheckpoint")
            },
            "notes": notes,
        }
