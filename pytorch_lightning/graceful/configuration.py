"""Reads the settings from ``configure`` and from the environment."""

import math
import os
from collections.abc import Callable
from typing import Any, get_args

from .core.settings import OnInterrupt, Settings

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class SettingError(ValueError):
    """A setting has a value that it does not accept."""


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise ValueError(text)
    return seconds


_Reader = tuple[Callable[[str], Any], str]
_ON_OR_OFF: _Reader = (_SWITCH.__getitem__, "1/0, true/false, yes/no or on/off")
_SECONDS: _Reader = (_seconds, "a number of seconds, 0 or more, such as 2 or 0.5")
_READERS: dict[str, _Reader] = {
    "on_interrupt": ({mode: mode for mode in get_args(OnInterrupt)}.__getitem__, "raise, return or exit"),
    "checkpoint": _ON_OR_OFF,
    "worker_timeout": _SECONDS,
    "rank_timeout": _SECONDS,
}
_configured: dict[str, Any] = {}


def configure(
    *,
    on_interrupt: OnInterrupt | None = None,
    checkpoint: bool | None = None,
    worker_timeout: float | None = None,
    rank_timeout: float | None = None,
) -> None:
    """Change settings for later Trainer calls in this process. What is given here wins over the environment.

    Args:
        on_interrupt: What the call does after Ctrl+C's shutdown: ``"raise"`` KeyboardInterrupt, ``"return"``, or
            ``"exit"`` with status 1.
        checkpoint: Whether a stopped ``fit`` saves a checkpoint.
        worker_timeout: Seconds that all DataLoader workers together get before they are killed.
        rank_timeout: Seconds that ranks wait for each other after one fails.

    Raises:
        SettingError: A value is not accepted. No setting is changed then.
    """
    given = zip(_READERS, (on_interrupt, checkpoint, worker_timeout, rank_timeout), strict=True)
    _configured.update({name: _read(name, value, _READERS[name]) for name, value in given if value is not None})


def current_settings() -> Settings:
    values = dict(_configured)
    for name, reader in _READERS.items():
        variable = f"PL_GRACEFUL_{name.upper()}"
        if name not in values and os.environ.get(variable, "").strip():
            values[name] = _read(variable, os.environ[variable], reader)
    return Settings(**values)


def is_enabled() -> bool:
    return bool(_read("PL_GRACEFUL", os.environ.get("PL_GRACEFUL", "").strip() or "1", _ON_OR_OFF))


def _read(name: str, value: object, reader: _Reader) -> Any:
    parse, accepted = reader
    try:
        return parse(str(value).strip().lower())
    except (KeyError, ValueError):
        raise SettingError(f"lightning-graceful: {name} is {value!r}, but it accepts {accepted}.") from None
