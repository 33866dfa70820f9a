"""Lets a Ctrl+C that comes while DataLoader workers start end the run like any other."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Optional

from torch.utils.data import DataLoader


def _raise_interrupt(signum: int, frame: Optional[FrameType]) -> None:
    """The SIGINT handler during a run, in the place of Python's own.

    The terminal sends SIGINT to the workers too, and one that is still starting exits with an error status. PyTorch's
    SIGCHLD handler would report that by raising wherever the main thread is by then, such as in ``on_exception``.

    """
    report_dead_workers = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if callable(report_dead_workers):

        def handle_quietly(signum: int, frame: Optional[FrameType]) -> None:
            with suppress(RuntimeError):
                report_dead_workers(signum, frame)

        # the signal connector's teardown undoes this
        signal.signal(signal.SIGCHLD, handle_quietly)
    raise KeyboardInterrupt


def _start_iterator(iterable: Iterable) -> Iterator:
    """Like ``iter``, but a first Ctrl+C waits for all workers to be started: a half-built iterator can't stop them."""
    if not (
        _starts_workers(iterable)
        and signal.getsignal(signal.SIGINT) is _raise_interrupt
        and threading.current_thread() is threading.main_thread()
    ):
        return iter(iterable)

    main_pid, was_pressed = os.getpid(), False

    def postpone(signum: int, frame: Optional[FrameType]) -> None:
        nonlocal was_pressed
        # forked workers inherit this handler, and have nothing to wait for
        if was_pressed or os.getpid() != main_pid:
            _raise_interrupt(signum, frame)
        was_pressed = True

    signal.signal(signal.SIGINT, postpone)
    try:
        return iter(iterable)
    finally:
        signal.signal(signal.SIGINT, _raise_interrupt)
        if was_pressed:
            _raise_interrupt(signal.SIGINT, None)


def _starts_workers(iterable: Iterable) -> bool:
    # subclasses don't always call `DataLoader.__init__`
    if not isinstance(iterable, DataLoader) or not getattr(iterable, "num_workers", 0):
        return False
    return not getattr(iterable, "persistent_workers", False) or getattr(iterable, "_iterator", None) is None
