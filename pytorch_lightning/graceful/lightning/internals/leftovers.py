"""Puts back what Lightning changes for a while and restores only when nothing goes wrong."""

from typing import TYPE_CHECKING

from torchmetrics import Metric

from .host import Host
from .tuner import ends_fit_after_search

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
    from torch.nn import Module


class Leftovers:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._trainer = host.trainer
        self._modes: list[tuple[Module, bool]] = []
        self._updates: list[tuple[Metric, int]] = []
        self._evaluation: object = None
        self._swapped: list[WeightAveraging] = []

    def enter_evaluation(self, loop: object) -> None:
        self._evaluation = loop
        self._modes = [(module, module.training) for module in self._trainer.lightning_module.modules()]
        self._updates = [(module, module.update_count) for module, _ in self._modes if isinstance(module, Metric)]

    def leave_evaluation(self) -> None:
        self._evaluation, self._modes, self._updates = None, [], []

    def note_swap(self, averaging: "WeightAveraging") -> None:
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
        host, callbacks = self._host, self._host.pl.callbacks
        self._trainer.lightning_module._metric_attributes = None
        self._forget_partial_evaluation()
        for averaging in host.callbacks_of(callbacks.StochasticWeightAveraging):
            self._cancel_batch_norm_epoch(averaging)
        # The Tuner takes its callback out again only when `fit` returns.
        for finder in filter(ends_fit_after_search, host.callbacks):
            if isinstance(finder, callbacks.LearningRateFinder | callbacks.BatchSizeFinder):
                vars(self._trainer)["callbacks"].remove(finder)

    def close_progress_bars(self) -> None:
        for bar in self._host.callbacks_of(self._host.pl.callbacks.ProgressBar):
            bar.reset_dataloader_idx_tracker()
            for stage in ("val", "test", "predict", "train"):
                if (meter := getattr(bar, f"_{stage}_progress_bar", None)) is not None:
                    meter.close()

    def _forget_partial_evaluation(self) -> None:
        if (results := getattr(self._evaluation, "_results", None)) is not None:
            results.reset()
        for metric, updates in self._updates:
            if metric.update_count != updates:
                metric.reset()

    def _cancel_batch_norm_epoch(self, averaging: "StochasticWeightAveraging") -> None:
        loop = self._trainer.fit_loop
        if averaging._model_contains_batch_norm and loop.max_epochs == averaging._max_epochs + 1 > 0:
            loop.max_epochs = averaging._max_epochs
            loop._skip_backward = False
            averaging.reset_momenta()
            if averaging.momenta:
                self._trainer.accumulate_grad_batches = averaging._accumulate_grad_batches
