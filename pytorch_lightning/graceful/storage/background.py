"""Writes one checkpoint at a time on a thread."""

import os
import signal
import threading
from collections.abc import Callable
from functools import cache

from ..base.process import blocked

_running: set["BackgroundWrite"] = set()


class BackgroundWrite:
    """Starts ``write`` at once."""

    def __init__(self, write: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(write,), name="graceful autosave", daemon=True)
        _wait_before_forks()
        # The thread inherits the mask, and so leaves signals to the thread that they have to interrupt.
        with blocked(signal.valid_signals()):
            self._thread.start()
            _running.add(self)

    @property
    def is_over(self) -> bool:
        return self._is_over.is_set()

    def wait(self) -> None:
        if threading.current_thread() is not self._thread:
            # In short waits, since Windows lets no Ctrl+C through during one.
            while not self._is_over.wait(0.1):
                pass
            self._thread.join()
            _running.discard(self)

    def _run(self, write: Callable[[], object]) -> None:
        try:
            write()
        except BaseException as error:
            self.error = error
        finally:
            self._is_over.set()


@cache
def _wait_before_forks() -> None:
    """A forked worker would inherit the open file, and whatever locks the thread holds."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_all, after_in_child=_running.clear)


def _wait_for_all() -> None:
    for write in list(_running):
        write.wait()
