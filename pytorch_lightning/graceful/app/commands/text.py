"""Prints what records say. Anyone may have written those, so none of it gets to control the terminal."""

import os
import sys
from collections.abc import Sequence

from ...storage.locations import is_url


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def short_path(location: str) -> str:
    here = os.path.realpath(os.getcwd()) + os.sep
    return location if is_url(location) else location.removeprefix(here)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
