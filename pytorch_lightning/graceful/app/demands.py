"""Refuses a call whose settings ask for what a layer that is off would have done."""

from collections.abc import Mapping

from ..base.settings import SettingError, Settings
from .patch import CONTINUING, SAFE_STOPS


def refuse_unmet(settings: Settings, off: Mapping[str, str]) -> None:
    """``off`` has the reason for each layer that is off."""
    demands = (
        (SAFE_STOPS, "stop_timeout", settings.stop_timeout),
        (SAFE_STOPS, "stall_timeout", settings.stall_timeout),
        (SAFE_STOPS, "stop_signals", settings.stop_signals),
        (CONTINUING, "auto_resume", settings.auto_resume),
        (CONTINUING, "resume", settings.resume),
        (CONTINUING, "autosave", settings.autosave),
    )
    for layer, name, value in demands:
        if value and layer in off:
            raise SettingError(f"`{name}` is set, but cannot work here: {off[layer]}. Unset it to run without it.")
