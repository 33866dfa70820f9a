"""The running totals of ``self.log``, which Lightning's checkpoints leave out."""

from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, TypedDict, TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from ...state.changes import Path
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.objects.signatures import is_single
from ...state.values import Unstorable, dumps
from .host import Host

if TYPE_CHECKING:
    from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection

_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache", "_update_count", "has_reset")
T = TypeVar("T")


class _Result(TypedDict):
    options: dict[str, object]
    sync: dict[str, bool]
    is_tensor: bool
    totals: dict[str, object]


class _State(TypedDict, total=False):
    connector: dict[str, object]
    training: dict[str, _Result]
    validation: dict[str, _Result]
    batch_size: int | None


class LoggedValues(Component):
    def __init__(self, host: Host) -> None:
        self._host, self._trainer, self._epoch_loop = host, host.trainer, host.loops.epoch_loop

    def freeze(self, place: Place) -> Frozen:
        connector = {name: copy(getattr(self._trainer._logger_connector, name)) for name in _CONNECTOR}

        def finish(saving: SaveRequest) -> _State:
            for name, value in list(connector.items()):
                with suppress(Unstorable):
                    dumps(value)
                    continue
                saving.notes.append(f"Lightning's {name.strip('_')} hold objects that a checkpoint cannot")
                del connector[name]
            training, validation = self._epoch_loop._results, self._epoch_loop.val_loop._results
            return _State(
                connector=connector,
                training={} if place == "epoch" else self._results(training, saving.notes),
                # Lightning has yet to reset the metrics among them.
                validation=self._results(validation, []) if place == "validation end" else {},
                batch_size=training.batch_size,
            )

        return finish

    def _results(self, results: "_ResultCollection", notes: list[str]) -> dict[str, _Result]:
        has_metrics = not all(result.is_tensor for result in results.values())
        saved, modules = {}, dict(self._trainer.lightning_module.named_modules()) if has_metrics else {}
        for key, result in results.items():
            meta = result.meta
            if meta.sync.group is not None or not (result.is_tensor or meta.metric_attribute in modules):
                if meta.on_epoch:
                    notes.append(f"the epoch's total of '{meta.name}' could not be saved")
                continue
            fields = _TOTALS if result.is_tensor else ("_update_count", "has_reset")
            saved[key] = _Result(
                options={name: getattr(meta, name) for name in _OPTIONS} | {"reduce_fx": meta.reduce_fx.__name__},
                sync={"_should": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only},
                is_tensor=result.is_tensor,
                totals={name: getattr(result, name) for name in fields if hasattr(result, name)},
            )
        return saved

    def public_state(self, state: object) -> _State:
        """``self.log`` takes only single numbers, but a hook can put anything among the Trainer's metrics."""
        public = cast("_State", state).copy()
        public["connector"] = {
            name: {key: each for key, each in value.items() if is_single(each)} if isinstance(value, dict) else value
            for name, value in public["connector"].items()
        }
        return public

    def drop_metrics(self, state: object, lost: list[Path], place: Place) -> dict[Path, bool]:
        """Takes out the metrics that have lost some state. Returns each with whether its value was computed already."""
        saved, dropped = cast("_State", state), dict[Path, bool]()
        for results, is_done in ((saved["training"], place == "epoch end"), (saved.get("validation", {}), True)):
            for key, result in list(results.items()):
                path = ("model", *str(result["options"]["metric_attribute"]).split("."))
                if not result["is_tensor"] and any(each[: len(path)] == path for each in lost):
                    dropped[path] = is_done
                    del results[key]
        return dropped

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved = cast("_State", state)
        vars(self._trainer._logger_connector).update(self._on_device(saved["connector"]))
        self._load(self._epoch_loop._results, saved["training"])
        self._load(self._epoch_loop.val_loop._results, saved.get("validation", {}))
        self._epoch_loop._results.batch_size = saved.get("batch_size")

    def _load(self, results: "_ResultCollection", saved: dict[str, _Result]) -> None:
        trainer, modules = self._trainer, dict(self._trainer.lightning_module.named_modules())
        classes = self._host.pl.trainer.connectors.logger_connector.result
        results.clear()
        for key, entry in saved.items():
            meta = classes._Metadata(**entry["options"])
            meta.sync = classes._Sync(fn=trainer.strategy.reduce, **entry["sync"])
            result = classes._ResultMetric(meta, entry["is_tensor"])
            vars(result).update(self._on_device(entry["totals"]))
            if not entry["is_tensor"]:
                if meta.metric_attribute not in modules:
                    continue
                result.value = modules[meta.metric_attribute]
            results[key] = result.to(trainer.strategy.root_device)

    def _on_device(self, value: T) -> T:
        device = self._trainer.strategy.root_device
        return cast("T", apply_to_collection(value, torch.Tensor, lambda tensor: tensor.to(device)))
