"""Without a command, says whether the package is active, for which Lightning, and with which settings."""

import argparse
import sys

from .app.commands.clean import clean
from .app.commands.runs import list_runs
from .app.commands.status import show_status
from .app.commands.text import complain
from .base.settings import SettingError, current_settings
from .storage.records import StateDirectory


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lightning_graceful", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("check", help="try whether a script resumes exactly: check SCRIPT [ARGUMENTS]")
    runs = commands.add_parser("runs", help="list the runs that have a record")
    runs.add_argument("--json", action="store_true", help="print a JSON list, for scripts")
    cleaning = commands.add_parser(
        "clean", help="remove what finished runs have left of this package's, once confirmed"
    )
    cleaning.add_argument("ids", nargs="*", metavar="ID", help="these runs in their place, finished or not")
    return parser


def main() -> int:
    if sys.argv[1:2] == ["check"]:  # before argparse, which would read the script's own options
        from .app.check import command

        return command.main(sys.argv[2:])
    arguments = _parser().parse_args()
    try:
        if arguments.command is None:
            return show_status()
        state = StateDirectory(current_settings().state_dir)
        return list_runs(state, as_json=arguments.json) if arguments.command == "runs" else clean(state, arguments.ids)
    except (SettingError, OSError) as error:
        complain(str(error))
        return 2


if __name__ == "__main__":
    sys.exit(main())
