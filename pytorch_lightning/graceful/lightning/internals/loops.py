"""Where a Trainer's loops are, as their counters and flags show it."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict, cast

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.loops.evaluation_loop import _EvaluationLoop
    from pytorch_lightning.loops.fit_loop import _FitLoop
    from pytorch_lightning.loops.progress import _BaseProgress, _ProcessedTracker
    from pytorch_lightning.loops.training_epoch_loop import _TrainingEpochLoop

Counters = dict[str, dict[str, object]]


class Validation(TypedDict):
    seen: dict[int, int]
    has_run: bool


class Trackers(NamedTuple):
    """Each counts what is ready, started, processed and completed. The hooks of its end come before the last."""

    current: "_ProcessedTracker"
    total: "_ProcessedTracker"


def is_at_last_batch(evaluation: object) -> bool:
    return cast("_EvaluationLoop", evaluation).batch_progress.is_last_batch


class Loops:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    # Lightning's own objects, for this package alone

    @property
    def fit_loop(self) -> "_FitLoop":
        return self._trainer.fit_loop

    @property
    def epoch_loop(self) -> "_TrainingEpochLoop":
        return self._trainer.fit_loop.epoch_loop

    @property
    def epoch_trackers(self) -> Trackers:
        return _trackers(self.fit_loop.epoch_progress)

    @property
    def batch_trackers(self) -> Trackers:
        return _trackers(self.epoch_loop.batch_progress)

    # How far they are

    @property
    def batches_begun(self) -> int:
        """In this epoch."""
        return self.epoch_loop.batch_progress.current.ready

    @property
    def batches_completed(self) -> int:
        """In this epoch, with their closing hooks."""
        return self.batch_trackers.current.completed

    @property
    def batches_done(self) -> int:
        """In all epochs."""
        return self.batch_trackers.total.processed

    @property
    def batch_number(self) -> int:
        """Of the latest to have begun, in all epochs."""
        return self.fit_loop.total_batch_idx

    @property
    def epoch_length(self) -> float:
        return self.fit_loop.max_batches

    @property
    def has_done_last_batch(self) -> bool:
        batches = self.batch_trackers.current
        return self.epoch_loop._num_ready_batches_reached() and batches.ready == batches.processed

    @property
    def open_end(self) -> Literal["epoch end", "batch end"] | None:
        """Whose closing hooks are being called."""
        epochs, batches = self.epoch_trackers.current, self.batch_trackers.current
        if epochs.processed > epochs.completed:
            return "epoch end"
        return "batch end" if batches.processed > batches.completed else None

    @property
    def is_fetching_for_a_step(self) -> bool:
        return (self._trainer.training and self.batches_begun > 0) or not self._trainer.global_step

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no optimizer step has used yet."""
        is_training = self._trainer.state.fn == "fit" and not self._trainer.sanity_checking
        return is_training and self.epoch_loop._should_accumulate()

    @property
    def batches_to_step(self) -> int:
        length = self._trainer.accumulate_grad_batches
        return length - self.batches_begun % length

    # Their limits

    @property
    def is_out_of_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    @property
    def is_out_of_epochs(self) -> bool:
        return self._is_epoch_limit(self.epoch_trackers.current.processed)

    def _is_epoch_limit(self, epochs: int) -> bool:
        return self._trainer.max_epochs is not None and 0 <= self._trainer.max_epochs <= epochs

    @property
    def has_done_all(self) -> bool:
        """The batches that ``max_steps`` and ``max_epochs`` allow."""
        is_last_epoch = self._is_epoch_limit(self.epoch_trackers.current.ready)
        return self.is_out_of_steps or (is_last_epoch and self.epoch_loop._num_ready_batches_reached())

    @property
    def is_stopping_early(self) -> bool:
        return self._trainer.should_stop and self.fit_loop._can_stop_early

    @property
    def is_stopping(self) -> bool:
        return self.is_out_of_steps or self.is_stopping_early

    @property
    def is_cut_short(self) -> bool:
        return self.is_stopping and not self.epoch_loop._num_ready_batches_reached()

    def drop_minimums(self) -> None:
        self.fit_loop.min_epochs = self.epoch_loop.min_steps = None

    # Their state

    def _progress(self) -> "dict[str, _BaseProgress]":
        loop = self.epoch_loop
        return {
            "epochs": self.fit_loop.epoch_progress,
            "batches": loop.batch_progress,
            "schedulers": loop.scheduler_progress,
            "optimizers": loop.automatic_optimization.optim_progress,
            "validation": loop.val_loop.batch_progress,
        }

    def counters(self) -> Counters:
        return {name: progress.state_dict() for name, progress in self._progress().items()}

    def load_counters(self, counters: Counters) -> None:
        for name, state in counters.items():
            self._progress()[name].load_state_dict(state)

    def validation(self) -> Validation:
        loop = self.epoch_loop.val_loop
        return Validation(seen=dict(loop._seen_batches_per_dataloader), has_run=loop._has_run)

    def load_validation(self, saved: Validation) -> None:
        loop = self.epoch_loop.val_loop
        loop._seen_batches_per_dataloader.update(saved["seen"])
        loop._has_run = saved["has_run"]

    def modes_before_validation(self) -> dict[str, bool]:
        return dict(self.epoch_loop.val_loop._module_mode.mode)

    def forget_unfinished_epoch(self) -> None:
        """Before a ``fit`` that follows a stopped one: the epoch starts over, so it must not be counted twice."""
        for epochs in self.epoch_trackers:
            epochs.ready = epochs.started = epochs.completed = epochs.processed

    def end_restart(self) -> None:
        """Loading a checkpoint tells the loops to guess their place, and to replay or skip work around it."""
        for loop in (self.fit_loop, self.epoch_loop, self.epoch_loop.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def _trackers(progress: "_BaseProgress") -> Trackers:
    return Trackers(progress.current, progress.total)  # type: ignore[attr-defined]
