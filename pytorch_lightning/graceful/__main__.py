"""``python -m lightning_graceful`` says whether the package is active, for which Lightning, with which settings."""

import argparse
import sys
from importlib.metadata import entry_points, version

from .app.activation import activate
from .base.settings import SettingError, current_settings, is_enabled
from .lightning.internals.namespace import LIGHTNING, PYTORCH_LIGHTNING, Namespace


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


def main() -> int:
    if sys.argv[1:2] == ["check"]:  # before argparse, which would read the script's own options
        from .app.check import command

        return command.main(sys.argv[2:])
    epilog = "`check SCRIPT [ARGUMENTS]` tries whether a script resumes exactly."
    argparse.ArgumentParser(prog="python -m lightning_graceful", description=__doc__, epilog=epilog).parse_args()
    try:
        settings = current_settings()._asdict()
        statuses = [_status(lightning) for lightning in (PYTORCH_LIGHTNING, LIGHTNING)]
    except SettingError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"lightning-graceful {version('lightning-graceful')}", *statuses, sep="\n")
    print(*(f"{name} = {value}" for name, value in settings.items()), sep="\n")
    return 0 if any(status.endswith(": active") for status in statuses) else 1


if __name__ == "__main__":
    sys.exit(main())
