"""Refuses a call whose settings ask for what a layer that is off would have done."""

from collections.abc import Mapping

from ..base.settings import SettingError, Settings
from .patch import CONTINUING, SAFE_STOPS

_NEEDS = {
    SAFE_STOPS: ("stop_timeout", "stall_timeout", "stop_signals"),
    CONTINUING: ("auto_resume", "resume", "autosave"),
}


def refuse_unmet(settings: Settings, off: Mapping[str, str]) -> None:
    """``off`` has the reason for each layer that is off."""
    for layer in _NEEDS.keys() & off.keys():
        for name in _NEEDS[layer]:
            if getattr(settings, name):
                raise SettingError(f"`{name}` is set, but cannot work here: {off[layer]}. Unset it to run without it.")
