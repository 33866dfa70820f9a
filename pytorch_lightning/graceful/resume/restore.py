"""Takes a ``fit`` back to the place where it was stopped.

Lightning's own restart logic guesses the place from its counters, and replays or skips work around it. Here the place
is known, so that logic is switched off and the loops are entered as if they had never been left.
"""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..stopping.run import Run
from ..trainer.leftovers import end_restart
from . import metrics
from .bookmarks import run_generators
from .data import Data
from .model import restore_model
from .stored import State


def gather(trainer: Any, value: Any, is_for_all: bool = False) -> list[Any]:
    """Every rank's value, on rank 0 or on all ranks. The others get an empty list."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size if trainer.is_global_zero or is_for_all else []
    if is_for_all:
        dist.all_gather_object(values, value)
    else:
        dist.gather_object(value, values or None)
    return values


def warn_inexact(path: object, reasons: list[str]) -> None:
    because = "; ".join(dict.fromkeys(reasons))
    warnings.warn(f"The resume from {path} is not exact: {because}. Training goes on.", stacklevel=1)


class Restore:
    def __init__(self, run: Run, data: Data, path: str, ranks: list[State]) -> None:
        self._run = run
        self._trainer = trainer = run.trainer
        self._data = data
        self._path = path
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._world_size = len(ranks)
        self._is_new_rank = trainer.global_rank >= len(ranks)
        self._saved = ranks[trainer.global_rank % len(ranks)]
        self._notes: list[str] = list(self._saved["notes"])
        self._progress: list[tuple[Any, State]] = []
        self.place = self._saved["place"]
        if self._world_size != trainer.world_size:
            self._notes.append(f"the world size was {self._world_size} and is now {trainer.world_size}")

    def enter_fit_loop(self) -> None:
        epoch_loop = self._epoch_loop
        end_restart(self._fit_loop)
        self._fit_loop._combined_loader_states_to_load = []
        counters = (
            *(epoch_loop.batch_progress, epoch_loop.scheduler_progress),
            *(epoch_loop.automatic_optimization.optim_progress, epoch_loop.val_loop.batch_progress),
        )
        self._progress = [(counter, counter.state_dict()) for counter in counters]
        # Lightning seeds the DistributedSampler of a reloaded loader with it.
        if self._saved["global_seed"] is not None:
            os.environ["PL_GLOBAL_SEED"] = self._saved["global_seed"]

    def before_epoch(self) -> None:
        self._data.restore(self._saved["data"], self._world_size, self._notes)
        self._restore_the_rest()

    def reenter_epoch(self) -> None:
        """``on_train_epoch_start`` has run already. These callbacks only set up in it what a checkpoint lacks."""
        trainer, lightning = self._trainer, self._run.lightning
        for loader in self._fit_loop._combined_loader.flattened:
            lightning.get("fabric.utilities.data:_set_sampler_epoch")(loader, trainer.current_epoch)
        for callback in lightning.callbacks(
            trainer, "ProgressBar", "GradientAccumulationScheduler", "StochasticWeightAveraging"
        ):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
        before, now = self._saved["accumulate_grad_batches"], trainer.accumulate_grad_batches
        if before != now:
            self._notes.append(f"accumulate_grad_batches was {before} and is now {now}")

    def within_epoch(self, start_loaders: Callable[[], None]) -> None:
        """The epoch loop has just set its counters to zero, and is about to call ``start_loaders``."""
        data = self._saved["data"]
        for counter, state in self._progress:
            counter.load_state_dict(state)
        is_epoch_over = self.place != "loaders" and "used" not in data
        if is_epoch_over:
            start_loaders()  # while they are dormant
        self._data.restore(data, self._world_size, self._notes)
        progress = self._epoch_loop.batch_progress
        if is_epoch_over:
            progress.is_last_batch = True
        elif data.get("is_rescaled") or ("used" in data and not data["train"]):
            done = data["used"] if data["train"] else 0
            progress.current.load_state_dict(dict.fromkeys(progress.current.state_dict(), done))
        if "used" in data:
            start_loaders()
            self._data.continue_epoch(data)
            self._data.restore_generators(data, [])
        self._restore_the_rest()
        if self.place == "validation" and getattr(self._trainer, "_val_check_time_interval", None) is not None:
            self._trainer._last_val_time = -math.inf

    def _restore_the_rest(self) -> None:
        trainer, saved, notes = self._trainer, self._saved, self._notes
        val_loop = self._epoch_loop.val_loop
        trainer.should_stop = trainer.should_stop or saved["should_stop"]
        val_loop._seen_batches_per_dataloader.update(saved["validation"]["seen"])
        val_loop._has_run = saved["validation"]["has_run"]
        for callback in self._run.lightning.callbacks(trainer, "ModelCheckpoint"):
            vars(callback).update(saved["checkpointers"].get(callback.state_key, {}))
        restore_model(trainer, saved["model"])
        metrics.restore_shared(trainer, saved["metrics"], notes)
        if self._world_size == trainer.world_size:
            metrics.restore_logged(trainer, self._run.lightning, saved["logged"])
        if not self._is_new_rank and (missing := run_generators(trainer).restore(saved["random"])):
            notes.append(f"there is no random generator for {', '.join(missing)} here")
        if reasons := [reason for rank_notes in gather(trainer, notes) for reason in rank_notes]:
            warn_inexact(self._path, reasons)
