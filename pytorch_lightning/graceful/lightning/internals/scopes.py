"""Tells a walk which of Lightning's objects and attributes are machinery, and which have said what their state is."""

import sys
from collections.abc import Collection, Iterable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ...base.torch_internals.objects import (
    OPTIMIZER_INTERNALS,
    is_torch_machinery,
    modules_by_id,
    parameters_of,
    submodules_of,
)
from ...state.generators import undisturbed
from ...state.objects.ownership import count_as_users, package_of
from ...state.objects.walk import Role, Scope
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


def users_packages(trainer: "Trainer", lightning: Namespace) -> frozenset[str]:
    """Those that define the module, the callbacks, the data module and the optimizers, also if they are installed."""
    pl = lightning.pl
    kinds = (pl.LightningModule, pl.LightningDataModule, pl.Callback, Optimizer)
    classes = (base for each in (*_hook_owners(trainer), *trainer.optimizers) for base in type(each).__mro__)
    packages = {package_of(each) for each in classes if issubclass(each, kinds) and not is_torch_machinery(each)}
    return frozenset(packages - {"torch", lightning.name.partition(".")[0]} - sys.stdlib_module_names)


def _hook_owners(trainer: "Trainer") -> list[object]:
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None), *callbacks_in(trainer))
    return [each for each in owners if each is not None]


def model_roots(trainer: "Trainer", lightning: Namespace) -> dict[str, object]:
    # A Trainer that validates by the clock has no `val_check_interval`.
    options = _Options(**{name: getattr(trainer, name, None) for name in _OPTIONS})
    module, *others = _hook_owners(trainer)
    roots: dict[str, object] = {"model": module, "trainer": options}
    for each in (*others, *(each for each in trainer.optimizers if _is_users_optimizer(lightning, type(each)))):
        name = type(each).__name__
        roots[name if name not in roots else f"{name}#{sum(other.startswith(name) for other in roots) + 1}"] = each
    return roots


def _is_users_optimizer(lightning: Namespace, kind: type) -> bool:
    is_framework = package_of(kind) in ("torch", lightning.name.partition(".")[0]) or is_torch_machinery(kind)
    return issubclass(kind, Optimizer) and not is_framework


def model_scope(trainer: "Trainer", lightning: Namespace, loaders: Iterable[object]) -> Scope:
    """The ``loaders`` are followed on their own."""
    count_as_users(users_packages(trainer, lightning))
    data = [each for loader in loaders for each in (loader, *(getattr(loader, "__dict__", {}).values()))]
    saved_anyway = (*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs))
    skipped = {id(each) for each in (*data, *saved_anyway)} - set(map(id, model_roots(trainer, lightning).values()))
    modules = modules_by_id(trainer.lightning_module)
    parameters = cache(lambda: set(map(id, parameters_of(modules.values()))))

    def has_weights(value: object) -> bool:
        return id(value) in modules or (not issubclass(type(value), torch.nn.Module) and id(value) in parameters())

    return Scope(
        max_objects=20_000,
        work=50_000,
        role_of=lambda value: (
            Role.SKIPPED if id(value) in skipped else _role_in_model(lightning, cast("type", type(value)))
        ),
        internals=lambda owner: internals_of(lightning, cast("type", type(owner))),
        has_weights=has_weights,
    )


@cache
def _role_in_model(lightning: Namespace, kind: type) -> Role | None:
    pl = lightning.pl
    if _is_machinery(lightning, kind):
        return Role.SKIPPED
    if kind is _Options:
        return Role.HELPER
    bases: list[type] = [pl.Callback, pl.LightningDataModule]
    if _is_users_optimizer(lightning, kind):
        bases.append(Optimizer)
    if any(
        issubclass(kind, base) and getattr(kind, "state_dict", None) is not vars(base)["state_dict"] for base in bases
    ):
        return Role.ELSEWHERE
    return Role.OWN if issubclass(kind, (*bases, pl.LightningModule)) else None


def data_scope(lightning: Namespace, packages: frozenset[str], *, is_stateful: bool) -> Scope:
    """A collate function can be a method of the module or the data module. Only their generators matter here."""
    count_as_users(packages)

    def role_of(value: object) -> Role | None:
        kind: type = type(value)
        if (role := _role_in_data(lightning, kind)) is not None:
            return role
        is_saved = is_stateful and hasattr(kind, "load_state_dict") and not issubclass(kind, torch.nn.Module)
        return Role.ELSEWHERE if is_saved else None

    def internals(owner: object) -> Collection[str]:
        kind: type = type(owner)
        if _role_in_data(lightning, kind) is not Role.FOREIGN:
            return ()
        parts, held = (torch.nn.Module, torch.utils.data.Dataset, DataLoader), vars(owner) | submodules_of(owner)
        return {*internals_of(lightning, kind), *(key for key in held if issubclass(type(held[key]), parts))}

    return Scope(max_objects=2_000, work=12_000, role_of=role_of, internals=internals, is_data=True)


@cache
def _role_in_data(lightning: Namespace, kind: type) -> Role | None:
    # A spawned worker whose data has none of Lightning's objects must not import it.
    if lightning.name not in sys.modules:
        return None
    pl = lightning.pl
    if _is_machinery(lightning, kind) or issubclass(kind, pl.Callback):
        return Role.SKIPPED
    return Role.FOREIGN if issubclass(kind, pl.LightningModule | pl.LightningDataModule) else None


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
def internals_of(lightning: Namespace, kind: type) -> frozenset[str]:
    pl = lightning.pl
    for base in (pl.LightningModule, pl.LightningDataModule, pl.Callback):
        if issubclass(kind, base):
            with undisturbed():
                return frozenset((*vars(base()), "log", "log_dict", "_hparams_initial")) - {"_hparams"}
    return frozenset(OPTIMIZER_INTERNALS if _is_users_optimizer(lightning, kind) else ())
