"""Does a save's slow part on a thread."""

import os
import signal
import threading
from collections.abc import Callable
from functools import cache

from ..base.clock import monotonic
from ..base.log import swallowing
from ..base.process import blocked

_running: set["BackgroundWork"] = set()


class BackgroundWork:
    """Starts ``work`` at once. It has to report its own errors."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.waited_seconds = 0.0
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="graceful autosave", daemon=True)
        _wait_before_forks()
        # The thread inherits the mask, and so leaves signals to the thread that they have to interrupt.
        with blocked(signal.valid_signals()):
            try:
                self._thread.start()
            finally:
                if self._thread.ident is not None:
                    _running.add(self)

    @property
    def is_over(self) -> bool:
        return self._is_over.is_set()

    def wait(self) -> None:
        if threading.current_thread() is self._thread:
            return
        began = monotonic()
        # In short waits, since Windows lets no Ctrl+C through during one.
        while not self._is_over.wait(0.1):
            pass
        self._thread.join()
        _running.discard(self)
        self.waited_seconds += monotonic() - began

    def _run(self, work: Callable[[], object]) -> None:
        try:
            with swallowing("finish the work in the background"):
                work()
        finally:
            self._is_over.set()


def wait_for_background_work() -> None:
    for work in list(_running):
        work.wait()


@cache
def _wait_before_forks() -> None:
    """A forked worker would inherit the open file, and whatever locks the thread holds."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=wait_for_background_work, after_in_child=_running.clear)
