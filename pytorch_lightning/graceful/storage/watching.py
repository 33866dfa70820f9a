"""Tells an observer of each file that this process is about to change, while it can still be copied.

Python's audit events show what goes through ``open``, ``os`` and ``shutil``. Writers in native code raise none, so
theirs have to call ``notify``. An audit hook cannot be removed, so it is added only once something is watched.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache


class Change(Enum):
    OVERWRITE = auto()
    """The file itself is written to, so that a hard link to it changes too."""
    APPEND = auto()
    REPLACE = auto()
    """The name is removed, or given to another file or directory."""


Observer = Callable[[str, Change], None]
"""Gets an absolute path or a URL, at which there may be nothing yet. An error that it raises prevents the change."""

_EVENTS = frozenset({"open", "os.truncate", "os.rename", "os.remove", "shutil.rmtree"})
_observers: list[Observer] = []
_thread = threading.local()


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    watch(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def watch(observer: Observer) -> None:
    """Watches until the process ends. Of several observers only the first is told, as it protects the files."""
    _add_audit_hook()
    _observers.append(observer)


def notify(path: object, change: Change) -> None:
    """Takes whatever a writer was given, and passes over what is no path."""
    if not _observers or not isinstance(path, str | bytes | os.PathLike) or getattr(_thread, "is_observing", False):
        return
    name = os.fsdecode(path)
    _thread.is_observing = True
    try:
        if "://" not in name:
            directory, last = os.path.split(name.rstrip(os.sep))
            # Opening follows a link, and removing or renaming does not.
            is_followed = change is not Change.REPLACE or last in (os.curdir, os.pardir)
            name = os.path.realpath(name) if is_followed else os.path.join(os.path.realpath(directory), last)
            if change is not Change.REPLACE and os.path.isdir(name):
                return  # `tempfile` opens a directory to make a file in it
        if "__pycache__" not in name and not name.startswith(("/proc/", "/sys/")):
            for observer in _observers[:1]:
                observer(name, change)
    finally:
        _thread.is_observing = False


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if not _observers or event not in _EVENTS:
        return
    if event == "open":
        path, _, flags = arguments
        if isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR):
            notify(path, Change.APPEND if flags & os.O_APPEND and not flags & os.O_TRUNC else Change.OVERWRITE)
    elif event == "os.truncate":
        notify(arguments[0], Change.OVERWRITE)
    else:
        # The paths come first, and then a directory's descriptor for each. `rmtree` removes its files by those.
        count = 2 if event == "os.rename" else 1
        if all(descriptor in (None, -1) for descriptor in arguments[count:]):
            for path in arguments[:count]:
                notify(path, Change.REPLACE)
