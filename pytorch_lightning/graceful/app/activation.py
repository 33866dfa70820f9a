"""The entry points that Lightning calls in every ``Trainer()``. They add no callback, and they never raise."""

import warnings
from contextlib import suppress
from functools import cache

from ..base.log import note_swallowed
from ..base.settings import SettingError, is_enabled
from ..lightning.internals.namespace import LIGHTNING, PYTORCH_LIGHTNING, Namespace


def for_pytorch_lightning() -> list[object]:
    return _factory(PYTORCH_LIGHTNING)


def for_lightning() -> list[object]:
    return _factory(LIGHTNING)


def _factory(lightning: Namespace) -> list[object]:
    with suppress(SettingError):  # `fit` reports it
        if not is_enabled():
            return []
    _activate_or_warn(lightning)
    return []


@cache
def _activate_or_warn(lightning: Namespace) -> None:
    if obstacles := activate(lightning):
        with suppress(UserWarning):  # warnings may have been turned into errors
            warnings.warn(f"lightning-graceful, on {lightning.name} {lightning.version}: {obstacles}.", stacklevel=1)


def activate(lightning: Namespace) -> str:
    """Returns what is off and why. That is empty if all is on."""
    try:
        # Late, because it imports torch, and may fail on an unknown one.
        from .layers import apply_layers

        off = apply_layers(lightning)
    except Exception as error:
        note_swallowed(error, "apply any layer")
        return f"everything is off, because of {error!r}"
    names = {reason: [name for name in off if off[name] == reason] for reason in off.values()}
    return "; ".join(f"{', '.join(map(repr, layers))} off, because {reason}" for reason, layers in names.items())
