"""The entry points that Lightning calls in every ``Trainer()``. They add no callback, and they never raise."""

import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from .configuration import SettingError, is_enabled
from .trainer.namespace import LIGHTNING, PYTORCH_LIGHTNING, Namespace


def for_pytorch_lightning() -> list[Any]:
    return _factory(PYTORCH_LIGHTNING)


def for_lightning() -> list[Any]:
    return _factory(LIGHTNING)


def _factory(lightning: Namespace) -> list[Any]:
    with suppress(SettingError):  # `fit` reports it
        if not is_enabled():
            return []
    _activate_or_warn(lightning)
    return []


@cache
def _activate_or_warn(lightning: Namespace) -> None:
    if (obstacle := activate(lightning)) is not None:
        with suppress(UserWarning):  # warnings may have been turned into errors
            warnings.warn(
                f"lightning-graceful is off for {lightning.name} {lightning.version}: {obstacle}.", stacklevel=1
            )


def activate(lightning: Namespace) -> str | None:
    """Returns what stands in the way, if anything does."""
    try:
        # Late, because it imports private parts of torch, which an unknown version may lack.
        from .trainer.apply import apply_seams

        apply_seams(lightning)
    except Exception as error:
        return str(error)
    return None
