"""Finds ``last.ckpt`` where Lightning's own search does not: on a remote store, or behind a weights-only file."""

import os
import re

from fsspec.core import url_to_fs

from .catalog import Catalog, CheckpointDirectory
from .locations import is_url


def mend_last(
    found: str | None, directories: list[CheckpointDirectory], last_name: str, *, for_fit: bool
) -> str | None:
    """``found`` is Lightning's answer. ``last_name`` is the pattern of such a file's name."""
    named = [(path, each) for each in directories if each.is_named for path in each.checkpoints]
    lasts = {path: directory for path, directory in named if re.match(last_name, os.path.basename(path))}
    if found is None:
        found = max(filter(is_url, lasts), key=_modified, default=None)
    if found is None or not for_fit or found not in lasts:
        return found
    catalog = Catalog([])
    file = catalog.open(found, lasts[found])
    if file is None or file.has_state or file.step >= 0:
        return found
    for path, directory in named:
        catalog.open(path, directory)
    full = [each for each in catalog.files if each.step >= 0]
    return max(full, key=lambda each: (each.path in lasts, _modified(each.path))).path if full else found


def _modified(location: str) -> float:
    fs, path = url_to_fs(location)
    return float(fs.modified(path).timestamp())
