"""Enters the loops of a ``fit`` as if they had never been left, and does the rest of a batch that a save fell into."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import torch

from ...base.shadowing import shadowed
from .host import Host

if TYPE_CHECKING:
    from pytorch_lightning.loops.fetchers import _DataFetcher


class Reentry:
    def __init__(self, host: Host) -> None:
        self._host, self._trainer, self._loops = host, host.trainer, host.loops
        self._was_restarting = False
        self._was_last_batch: bool | None = None

    def take_over(self) -> None:
        """From Lightning's own restart logic."""
        self._was_restarting = self._loops.fit_loop.restarting
        self._loops.end_restart()

    def take_back_begun_batch(self, is_within_epoch: bool) -> None:
        self._loops.epoch_loop.batch_progress.is_last_batch &= not is_within_epoch
        current, total = self._loops.batch_trackers
        # The totals also count each step that has ended an earlier epoch with StopIteration.
        total.ready -= current.ready - current.processed
        total.started -= current.started - current.processed
        current.ready = current.started = current.processed

    def take_back_epoch_end(self) -> None:
        for epochs in self._loops.epoch_trackers:
            epochs.processed -= 1

    def skip_to_epoch_end(self) -> None:
        batches = self._loops.epoch_loop.batch_progress
        self._was_last_batch, batches.is_last_batch = batches.is_last_batch, True

    def arrive_at_epoch_end(self) -> None:
        """Lightning steps no plateau scheduler for an epoch that ended before its last batch."""
        if self._was_last_batch is not None:
            self._loops.epoch_loop.batch_progress.is_last_batch, self._was_last_batch = self._was_last_batch, None

    @contextmanager
    def as_in_stock(self, has_epoch_ended: bool) -> Iterator[None]:
        """For ``on_train_start``, which sees Lightning's restart flag, and an ending epoch as over."""
        fit_loop, epoch_loop, epochs = self._loops.fit_loop, self._loops.epoch_loop, self._loops.epoch_trackers.current
        will_validate = epoch_loop._should_check_val_epoch()  # or its loaders would be built an epoch early
        epochs.processed += has_epoch_ended
        fit_loop._restarting = self._was_restarting
        try:
            with shadowed(epoch_loop, "_should_check_val_epoch", partial(bool, will_validate)):
                yield
        finally:
            fit_loop._restarting = False
            epochs.processed -= has_epoch_ended

    # The rest of a batch. Each of these goes on to the validation, if one is due, and to the schedulers.

    def finish_batch(
        self,
        around_hooks: AbstractContextManager[None],
        around_log: AbstractContextManager[None],
        arguments: tuple[object, ...],
    ) -> None:
        """``arguments`` are the step's outputs and its batch."""
        loop, logs = self._loops.epoch_loop, self._trainer._logger_connector
        with around_hooks:
            logs._first_loop_iter = loop.batch_idx == 0
            self._host.call_hook("on_train_batch_end", *arguments, loop.batch_idx)
        logs.on_batch_end()
        loop.batch_progress.increment_completed()
        with around_log:
            logs.update_train_step_metrics()
        self._end_advance()

    def validate_again(self) -> None:
        if getattr(self._trainer, "_val_check_time_interval", None) is not None:
            vars(self._trainer)["_last_val_time"] = -math.inf
        self._end_advance()

    def finish_validation(self, around_hooks: AbstractContextManager[None]) -> None:
        loop, module, logs = self._loops.epoch_loop, self._trainer.lightning_module, self._trainer._logger_connector

        def only_its_end() -> None:
            logs._first_loop_iter = None
            loop.val_loop._module_mode.capture(module)
            module.eval()
            with around_hooks, torch.no_grad():
                loop.val_loop._on_evaluation_end()
            loop.val_loop._on_evaluation_model_train()

        logs._first_loop_iter = loop.batch_idx == 0
        with (
            shadowed(loop, "_should_check_val_fx", lambda _: True),
            shadowed(module, "on_validation_model_zero_grad", None),
            shadowed(loop.val_loop, "run", only_its_end),
        ):
            self._end_advance()

    def _end_advance(self) -> None:
        self._loops.epoch_loop.on_advance_end(cast("_DataFetcher", self._loops.fit_loop._data_fetcher))
