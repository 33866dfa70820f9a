"""An object that keeps a process id beside its generator makes a new generator in every new process.

That would throw the restored one away, so the object is told that this process has made it. That is safe only if
nothing else is made along with the generator, such as an open file.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from ..changes import Path
from .walk import Slot, assign, attributes_of


class Stamp(NamedTuple):
    names: list[str]
    outline: dict[str, str]
    """Of the other attributes."""


def find(generators: list[Slot]) -> Iterator[tuple[Path, tuple[object, ...]]]:
    """Each stamp as a plain tuple, with the path of its first attribute."""
    pid = os.getpid()
    for path, owner in {slot.path[:-1]: slot.owner for slot in generators}.items():
        equal = (name for name, value in attributes_of(owner).items() if type(value) is int and value == pid)
        # In a container, a process id is as small as a count.
        if names := [name for name in equal if pid > 1000 or "pid" in name.lower()]:
            yield (*path, names[0]), tuple(Stamp(names, _outline(owner, names)))


def renew(owner: object, stamp: Stamp) -> None:
    """Once the generator is back."""
    now = _outline(owner, stamp.names)
    if missing := [name for name, outline in stamp.outline.items() if now.get(name) != outline]:
        raise ValueError(f"a new process makes {missing[0]} anew, and the generator with it")
    for name in stamp.names:
        assign(owner, name, os.getpid())


def _outline(owner: object, left_out: list[str]) -> dict[str, str]:
    return {
        name: f"{type(value).__name__} {bool(value) if type(value) in (bool, dict, list, set) else ''}"
        for name, value in attributes_of(owner).items()
        if name not in left_out
    }
