"""Says whether the package is active, for which Lightning, and with which settings."""

from importlib.metadata import entry_points, version

from ...base.settings import current_settings, is_enabled
from ...lightning.internals.namespace import LIGHTNING, PYTORCH_LIGHTNING, Namespace
from ..activation import activate


def _status(lightning: Namespace) -> str:
    try:
        name = f"{lightning.name} {lightning.version}"
    except ImportError:
        return f"{lightning.name}: not installed"
    if not is_enabled():
        return f"{name}: off (PL_GRACEFUL)"
    if "lightning_graceful" not in entry_points(group=f"{lightning.name}.callbacks_factory").names:
        return f"{name}: off (the entry point is missing; install the package with pip)"
    return f"{name}: {activate(lightning) or 'active'}"


def show_status() -> int:
    settings = current_settings()._asdict()
    statuses = [_status(lightning) for lightning in (PYTORCH_LIGHTNING, LIGHTNING)]
    print(f"lightning-graceful {version('lightning-graceful')}", *statuses, sep="\n")
    print(*(f"{name} = {value}" for name, value in settings.items()), sep="\n")
    return 0 if any(status.endswith(": active") for status in statuses) else 1
