"""Reads the hidden files that versions 0.1 and 0.2 kept beside their checkpoints, in the place of a record."""

import posixpath
import re

from fsspec.core import url_to_fs

from .locations import names_in

_UNFINISHED = ".unfinished-"


def _home(directory: str) -> str:
    """Those of a logger's ``checkpoints`` are one level up."""
    return re.sub(r"([/\\]version_\d+)[/\\]checkpoints/?$", r"\1", directory)


def unfinished_runs(directory: str) -> set[str]:
    return {name.removeprefix(_UNFINISHED) for name in names_in(_home(directory)) if name.startswith(_UNFINISHED)}


def passed_name(checkpoint_name: str) -> str:
    """Of the marker that says that the run of a stop checkpoint has finished since."""
    return f".{checkpoint_name.replace('ckpt_', 'ckpt-')}.passed"


def remove_unfinished(directory: str, run: str) -> None:
    fs, root = url_to_fs(_home(directory))
    if fs.exists(path := posixpath.join(root, _UNFINISHED + run)):
        fs.rm_file(path)
