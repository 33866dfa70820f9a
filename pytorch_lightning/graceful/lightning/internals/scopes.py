"""Tells a walk which of Lightning's objects and attributes are machinery, and which have said what their state is."""

from collections.abc import Collection, Iterable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ...base.torch_internals.objects import OPTIMIZER_INTERNALS, submodules_of
from ...state.generators import undisturbed
from ...state.objects.walk import Role, Scope, is_users
from .host import callbacks_in
from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


_OPTIONS = (
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs", "log_every_n_steps"),
)


class _Options(SimpleNamespace):
    """Those of the Trainer's that a hook can change, and that Lightning itself does not."""


def model_roots(trainer: "Trainer") -> dict[str, object]:
    options = _Options(**{name: getattr(trainer, name) for name in _OPTIONS})
    roots: dict[str, object] = {"model": trainer.lightning_module, "trainer": options}
    datamodule = getattr(trainer, "datamodule", None)
    optimizers = [each for each in trainer.optimizers if is_users(type(each))]
    for each in [datamodule] * (datamodule is not None) + [*callbacks_in(trainer), *optimizers]:
        name = type(each).__name__
        roots[name if name not in roots else f"{name}#{sum(other.startswith(name) for other in roots) + 1}"] = each
    return roots


def model_scope(trainer: "Trainer", lightning: Namespace, loaders: Iterable[object]) -> Scope:
    """The ``loaders`` are followed on their own."""
    pl = lightning.pl
    data = [each for loader in loaders for each in (loader, *(getattr(loader, "__dict__", {}).values()))]
    saved_anyway = (*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs))
    skipped = {id(each) for each in (*data, *saved_anyway)} - set(map(id, model_roots(trainer).values()))

    def role_of(value: object) -> Role | Literal["skip"] | None:
        kind: type = type(value)
        if id(value) in skipped or _is_machinery(lightning, kind):
            return "skip"
        if kind is _Options:
            return "helper"
        for base in (pl.Callback, pl.LightningDataModule, *[Optimizer] * is_users(kind)):
            if issubclass(kind, base) and getattr(kind, "state_dict", None) is not base.state_dict:
                return "elsewhere"
        return "own" if issubclass(kind, pl.Callback | pl.LightningDataModule | pl.LightningModule) else None

    modules = set(map(id, trainer.lightning_module.modules()))
    parameters = cache(lambda: set(map(id, trainer.lightning_module.parameters())))

    def has_weights(value: object) -> bool:
        return id(value) in (modules if issubclass(type(value), torch.nn.Module) else parameters())

    return Scope(50_000, role_of, lambda owner: _internals(lightning, cast("type", type(owner))), has_weights)


def data_scope(lightning: Namespace, is_stateful: bool) -> Scope:
    """A collate function can be a method of the module or the data module. Only their generators matter here."""
    pl = lightning.pl

    def role_of(value: object) -> Role | Literal["skip"] | None:
        kind: type = type(value)
        if _is_machinery(lightning, kind) or issubclass(kind, pl.Callback):
            return "skip"
        if issubclass(kind, pl.LightningModule | pl.LightningDataModule):
            return "foreign"
        is_saved = is_stateful and hasattr(kind, "load_state_dict") and not issubclass(kind, torch.nn.Module)
        return "elsewhere" if is_saved else None

    def internals(owner: object) -> Collection[str]:
        if issubclass(type(owner), pl.LightningModule | pl.LightningDataModule):
            parts = (torch.nn.Module, torch.utils.data.Dataset, DataLoader)
            held = vars(owner) | submodules_of(owner)
            return {
                *_internals(lightning, cast("type", type(owner))),
                *(key for key in held if issubclass(type(held[key]), parts)),
            }
        return ()

    return Scope(2_000, role_of, internals)


@cache
def _is_machinery(lightning: Namespace, kind: type) -> bool:
    """Lightning's own objects, of which only a bare module holds state that it does not save."""
    pl = lightning.pl
    bases = (pl.Trainer, pl.callbacks.ProgressBar, pl.callbacks.ModelCheckpoint, pl.loggers.Logger)
    is_lightnings = kind.__module__.startswith((f"{lightning.name}.", f"{lightning.fabric_name}."))
    return issubclass(kind, bases) or (
        is_lightnings and not issubclass(kind, torch.nn.Module | dict | torch.utils.data.Sampler)
    )


@cache
def _internals(lightning: Namespace, kind: type) -> frozenset[str]:
    pl = lightning.pl
    for base in (pl.LightningModule, pl.LightningDataModule, pl.Callback):
        if issubclass(kind, base):
            with undisturbed():
                return frozenset((*vars(base()), "log", "log_dict", "_hparams_initial")) - {"_hparams"}
    return frozenset(OPTIMIZER_INTERNALS if issubclass(kind, Optimizer) and is_users(kind) else ())
