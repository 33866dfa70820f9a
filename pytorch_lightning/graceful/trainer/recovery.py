"""Puts back what Lightning changes for a while and restores only when nothing goes wrong."""

from typing import Any

from .namespace import Namespace


class Recovery:
    def __init__(self, trainer: Any, lightning: Namespace) -> None:
        self._trainer = trainer
        self._lightning = lightning
        self._modes: list[tuple[Any, bool]] = []
        self._updates: list[tuple[Any, int]] = []
        self._evaluation: Any = None
        self._swapped: list[Any] = []

    def enter_evaluation(self, loop: Any) -> None:
        self._evaluation = loop
        self._modes = [(module, module.training) for module in self._trainer.lightning_module.modules()]
        self._updates = [(module, module._update_count) for module, _ in self._modes if is_metric(module)]

    def leave_evaluation(self) -> None:
        self._evaluation, self._modes, self._updates = None, [], []

    def note_swap(self, averaging: Any) -> None:
        if averaging in self._swapped:
            self._swapped.remove(averaging)
        else:
            self._swapped.append(averaging)

    def restore_model(self) -> None:
        """Runs before anything is saved, so that no checkpoint has raw and averaged weights the wrong way round."""
        module = self._trainer.lightning_module
        module._current_fx_name = None
        for submodule, was_training in self._modes:
            submodule.training = was_training
        for averaging in self._swapped[::-1]:
            averaging._swap_models(module)
        self._swapped.clear()

    def restore_trainer(self) -> None:
        trainer = self._trainer
        trainer.lightning_module._metric_attributes = None
        self._forget_partial_evaluation()
        for averaging in self._lightning.callbacks(trainer, "StochasticWeightAveraging"):
            self._cancel_batch_norm_epoch(averaging)
        # The Tuner takes its callback out again only when `fit` returns.
        finders = self._lightning.callbacks(trainer, "LearningRateFinder", "BatchSizeFinder")
        for finder in filter(lambda finder: finder._early_exit, finders):
            trainer.callbacks.remove(finder)

    def tear_down_loops(self) -> None:
        loop = self._trainer._active_loop
        if loop is None:
            return
        # Lightning's teardown asks the loaders for their length, which fails if their first `iter` never finished.
        fetcher = loop._data_fetcher
        if fetcher is not None and fetcher._combined_loader is not None and fetcher._combined_loader._iterator is None:
            fetcher._combined_loader.reset()
            loop._data_fetcher = None
        loop.teardown()

    def close_progress_bars(self) -> None:
        for bar in self._lightning.callbacks(self._trainer, "ProgressBar"):
            bar.reset_dataloader_idx_tracker()
            for stage in ("val", "test", "predict", "train"):
                if (meter := getattr(bar, f"_{stage}_progress_bar", None)) is not None:
                    meter.close()

    def _forget_partial_evaluation(self) -> None:
        if getattr(self._evaluation, "_results", None) is not None:
            self._evaluation._results.reset()
        for metric, updates in self._updates:
            if metric._update_count != updates:
                metric.reset()

    def _cancel_batch_norm_epoch(self, averaging: Any) -> None:
        loop = self._trainer.fit_loop
        if averaging._model_contains_batch_norm and loop.max_epochs == averaging._max_epochs + 1 > 0:
            loop.max_epochs -= 1
            loop._skip_backward = False
            averaging.reset_momenta()
            if averaging.momenta:
                self._trainer.accumulate_grad_batches = averaging._accumulate_grad_batches


def is_metric(module: Any) -> bool:
    """Whether this is a torchmetrics ``Metric``."""
    return "_update_count" in vars(module)


def forget_unfinished_epoch(fit_loop: Any) -> None:
    """Before a ``fit`` that follows a stopped one: the epoch starts over, so it must not be counted twice."""
    for counters in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        counters.ready = counters.started = counters.completed = counters.processed


def end_restart(fit_loop: Any) -> None:
    """Loading a checkpoint tells the loops to guess their place, and to replay or skip work around it. Undo that."""
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
