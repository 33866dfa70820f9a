"""Lightning's own state at one moment, in a form that is quick to take and can be put back."""

from argparse import Namespace as Arguments
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchmetrics import Metric

from ...base.torch_internals.objects import OPTIMIZER_INTERNALS, is_torch_machinery
from ...state.objects.ownership import is_users
from ...state.undo.copies import UndoLog
from ...state.undo.step_note import NoteScope
from .host import Host, callbacks_in
from .namespace import Namespace
from .scopes import internals_of

if TYPE_CHECKING:
    from pytorch_lightning.loops.progress import _Progress

Fields = dict[str, object]
_METRIC_SETTINGS = frozenset(
    (
        *("_defaults", "_persistent", "_reductions", "_update_signature", "update", "compute"),
        *("dist_sync_fn", "distributed_available_fn", "process_group", "fn"),
    )
)


class LoopNote:
    """Shallow copies of dicts. That is enough, since Lightning replaces a total and does not change it in place."""

    __slots__ = ("_copies", "_targets", "_values", "_where")

    def __init__(self, targets: list[Fields], where: list[tuple[object, str]]) -> None:
        self._targets, self._copies = targets, list(map(dict.copy, targets))
        self._where, self._values = where, [getattr(owner, name) for owner, name in where]

    def put_back(self, log: UndoLog) -> None:
        for target, copied in zip(self._targets, self._copies, strict=True):
            log.note(partial(_refill, target, dict.copy(target)))
            _refill(target, copied)
        for (owner, name), value in zip(self._where, self._values, strict=True):
            log.note(partial(setattr, owner, name, getattr(owner, name)))
            setattr(owner, name, value)


def _refill(target: Fields, contents: Fields) -> None:
    dict.clear(target)
    dict.update(target, contents)


class LoopNotes:
    """For one epoch."""

    def __init__(self, host: Host) -> None:
        self._trainer, self._logs = host.trainer, host.trainer._logger_connector
        fit, loop = host.loops.fit_loop, host.loops.epoch_loop
        self._batches, self._results = host.loops.batch_trackers.current, loop._results
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        counted: list[_Progress] = [
            *(fit.epoch_progress, loop.batch_progress, loop.scheduler_progress, loop.val_loop.batch_progress),
            *(optimizer.step, optimizer.zero_grad, loop.manual_optimization.optim_step_progress),
        ]
        self._uncounted: int | None = None
        self._steps = optimizer.step.total, loop.manual_optimization.optim_step_progress.total
        plateaus = [config for config in self._trainer.lr_scheduler_configs if config.reduce_on_plateau]
        self._has_plateau_steps = any(config.interval == "step" for config in plateaus)
        self._counters = [vars(tracker) for each in counted for tracker in (each.total, each.current)]
        self._counters += [vars(config.scheduler) for config in plateaus]
        self._epochs_and_batches = self._counters[:4]
        self._where: list[tuple[object, str]] = [
            (loop, "_batches_that_stepped"),
            (loop.batch_progress, "is_last_batch"),
            (self._trainer, "should_stop"),
            (self._trainer, "accumulate_grad_batches"),
            (self._logs, "_first_loop_iter"),
            (self._logs, "_current_fx"),
            (self._results, "batch_size"),
        ]

    def _common(self) -> list[Fields]:
        logs = self._logs
        groups = [group for optimizer in self._trainer.strategy.optimizers for group in optimizer.param_groups]
        metrics = cast("list[Fields]", [logs._callback_metrics, logs._logged_metrics, logs._progress_bar_metrics])
        return self._counters + groups + metrics

    def _totals(self) -> list[Fields]:
        return [self._results, *(each.__dict__ for each in self._results.values())]

    def take(self) -> LoopNote:
        """Before code that logs nothing."""
        return LoopNote(self._common(), self._where)

    def take_after_batch(self) -> LoopNote:
        """After the batch's last hook, from where Lightning only logs and counts."""
        return self.take() if self._has_plateau_steps else LoopNote(self._epochs_and_batches, self._where)

    def take_with_totals(self) -> LoopNote:
        return LoopNote(self._common() + self._totals(), self._where)

    def take_with_fetcher(self) -> LoopNote:
        """For going back over more than one fetch."""
        fetcher = self._trainer.fit_loop._data_fetcher
        assert fetcher is not None
        where = [*self._where, (fetcher, "fetched"), (fetcher, "done"), (fetcher.combined_loader._iterator, "_idx")]
        return LoopNote(self._common() + self._totals(), where)

    @property
    def steps(self) -> int:
        """``global_step``, read more quickly."""
        return self._steps[0].completed + self._steps[1].completed

    @property
    def batch_index(self) -> int:
        """Of the training batch that is being worked on, or comes next."""
        return self._batches.completed

    @property
    def is_between_step_and_hooks(self) -> bool:
        batches = self._batches
        return batches.ready == batches.processed > batches.completed

    def before_fetch(self) -> None:
        if self._uncounted is None:
            self._uncounted = self._fetches_not_counted()

    def _fetches_not_counted(self) -> int:
        fetcher = self._trainer.fit_loop._data_fetcher
        assert fetcher is not None and fetcher.combined_loader._iterator is not None
        return fetcher.combined_loader._iterator._idx - fetcher.fetched

    def count_last_fetch(self, log: UndoLog) -> None:
        """The fetcher counts a batch only after it has told the profiler, which can raise."""
        fetcher = self._trainer.fit_loop._data_fetcher
        if fetcher is not None and self._uncounted is not None and self._fetches_not_counted() > self._uncounted:
            log.note(partial(setattr, fetcher, "fetched", fetcher.fetched))
            fetcher.fetched += 1

    def is_training_fetcher(self, fetcher: object) -> bool:
        return fetcher is self._trainer.fit_loop._data_fetcher


def steps_logged(host: Host) -> int:
    """Lightning's count for its loggers, which its checkpoint has only of the rank that writes."""
    return host.loops.epoch_loop._batches_that_stepped


def set_steps_logged(host: Host, count: int) -> None:
    host.loops.epoch_loop._batches_that_stepped = count


def note_scope(host: Host, loaders: Callable[[], Iterable[object]]) -> NoteScope:
    trainer, lightning = host.trainer, host.lightning

    def roots() -> dict[str, object]:
        data = (getattr(loader, name, None) for loader in loaders() for name in ("dataset", "sampler", "batch_sampler"))
        found: dict[str, object] = {"model": trainer.lightning_module}
        for each in (
            host.datamodule,
            *(each for each in callbacks_in(trainer) if not host.is_bookkeeper(each)),
            *(config.scheduler for config in trainer.lr_scheduler_configs),
            *(each for each in (*trainer.optimizers, *data) if is_users(type(each))),
        ):
            if each is not None:
                name = type(each).__name__
                found[f"{name}#{len(found)}" if name in found else name] = each
        return found

    def internals(owner: object) -> Collection[str]:
        kind = type(owner)
        if issubclass(kind, Metric):
            return _METRIC_SETTINGS
        return OPTIMIZER_INTERNALS if issubclass(kind, Optimizer) else internals_of(lightning, cast("type", kind))

    is_followed, device = cache(partial(_is_followed, lightning)), trainer.strategy.root_device
    return NoteScope(roots, is_followed, internals, device, has_weights=not host.are_weights_sharded)


def _is_followed(lightning: Namespace, kind: type) -> bool:
    pl = lightning.pl
    machinery = (
        *(pl.Trainer, pl.loggers.Logger, pl.callbacks.ProgressBar, pl.strategies.Strategy, pl.profilers.Profiler),
        *(Optimizer, DataLoader, BaseException, type),
    )
    if issubclass(kind, machinery) or is_torch_machinery(kind):
        return False
    is_holder = issubclass(kind, torch.nn.Module | SimpleNamespace | Arguments)
    return is_holder or is_users(kind) or hasattr(kind, "load_state_dict")
