"""The running totals of logged values and torchmetrics, which Lightning's checkpoints leave out."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from ..trainer.leftovers import is_metric
from ..trainer.namespace import Namespace
from .stored import State, is_plain

_RESULTS = ".trainer.connectors.logger_connector.result"
_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache", "_update_count", "has_reset")


def on_device(value: Any, device: torch.device | str) -> Any:
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.detach().to(device))


def capture_shared(trainer: Any) -> State:
    """What a validation changes too. It is a copy, so it can be put back if that validation is cut short."""
    connector = trainer._logger_connector
    return {
        "connector": {name: _copy(getattr(connector, name)) for name in _CONNECTOR},
        "torchmetrics": {
            name: {field: _copy(getattr(metric, field)) for field in (*metric._defaults, "_update_count")}
            for name, metric in _torchmetrics(trainer).items()
        },
    }


def restore_shared(trainer: Any, saved: State, notes: list[str]) -> None:
    for name, value in on_device(saved["connector"], trainer.strategy.root_device).items():
        setattr(trainer._logger_connector, name, value)
    metrics = _torchmetrics(trainer)
    for name, fields in saved["torchmetrics"].items():
        if name not in metrics:
            notes.append(f"the model no longer has the metric '{name}'")
            continue
        metrics[name]._computed = None
        for field, value in on_device(fields, metrics[name].device).items():
            setattr(metrics[name], field, value)


def storable(shared: State, notes: list[str]) -> State:
    for part in shared.values():
        for name in [name for name, value in part.items() if not is_plain(value)]:
            notes.append(f"'{name}' holds objects that a checkpoint cannot")
            del part[name]
    return dict(on_device(shared, "cpu"))


def _copy(value: Any) -> Any:
    # Metrics add to tensors in place, but only append to lists.
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, list | dict) else value


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    return {name: module for name, module in trainer.lightning_module.named_modules() if is_metric(module)}


def save_logged(trainer: Any, notes: list[str]) -> State:
    """What ``self.log`` has gathered in this training epoch."""
    saved = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        if meta.sync.group is not None or not (result.is_tensor or meta.metric_attribute in _torchmetrics(trainer)):
            if meta.on_epoch:
                notes.append(f"the epoch's total of '{meta.name}' could not be saved")
            continue
        fields = _TOTALS if result.is_tensor else ("_update_count", "has_reset")
        saved[key] = {
            "options": {name: getattr(meta, name) for name in _OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "totals": on_device({name: getattr(result, name) for name in fields if hasattr(result, name)}, "cpu"),
        }
    return saved


def restore_logged(trainer: Any, lightning: Namespace, saved: State) -> None:
    module, results, metrics = lightning.get(_RESULTS), trainer.fit_loop.epoch_loop._results, _torchmetrics(trainer)
    for key, entry in saved.items():
        meta = module._Metadata(**entry["options"])
        meta.sync = module._Sync(fn=trainer.strategy.reduce, **entry["sync"])
        result = module._ResultMetric(meta, entry["is_tensor"])
        vars(result).update(on_device(entry["totals"], trainer.strategy.root_device))
        if not entry["is_tensor"]:
            if meta.metric_attribute not in metrics:
                continue
            result.value = metrics[meta.metric_attribute]
        results[key] = result.to(trainer.strategy.root_device)
