"""Writes to the user's terminal around progress bars, and carries on when the terminal is gone."""

import errno
import itertools
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TextIO

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm.std import TqdmDefaultWriteLock, tqdm

from .log import swallowing
from .shadowing import shadowed

# A closing terminal or a dying `tee` breaks the stream a moment before the signal gets to us.
_SIGNAL_LAG_SECONDS = 0.5
_DRAWING_SECONDS = 0.2


def announce(text: str, on_every_rank: bool = False) -> None:
    """Print a line above the progress bar."""
    if not on_every_rank and getattr(rank_zero_only, "rank", 0) != 0:
        return
    with swallowing("print a line"):
        if hasattr(sys.stderr, "rich_proxied_file"):  # Rich would break a long path into pieces
            sys.modules["rich"].get_console().print(text, soft_wrap=True, markup=False, highlight=False, emoji=False)
            return
        with ExitStack() as undo:
            # An exception in the middle of drawing a bar leaves tqdm's lock taken for good.
            if TqdmDefaultWriteLock.th_lock.acquire(timeout=_DRAWING_SECONDS):
                undo.callback(TqdmDefaultWriteLock.th_lock.release)
            undo.enter_context(tqdm.external_write_mode(file=sys.stderr, nolock=True))
            sys.stderr.write(text + "\n")
            sys.stderr.flush()


def warn(text: str) -> None:
    with suppress(UserWarning):  # warnings may have been turned into errors
        warnings.warn(text, stacklevel=2)


def is_notebook_kernel() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and multiprocessing.parent_process() is None


@contextmanager
def surviving_closed_output(is_stopping: Callable[[], bool]) -> Iterator[None]:
    """Discard output that has nowhere to go once the run is stopping.

    Otherwise the progress bar's next write would turn the stop into an error, and nothing would be saved. Bars keep
    their own reference to the stream, so the stream's methods are shadowed in place.
    """
    streams = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "__dict__")]
    with ExitStack() as undo:
        for stream, name in itertools.product(streams, ("write", "flush")):
            method = getattr(stream, name, None)
            if method is not None and getattr(method, "func", None) is not _tolerate:  # a run on another thread has it
                undo.enter_context(shadowed(stream, name, partial(_tolerate, method, stream, is_stopping)))
        try:
            yield
        finally:
            if is_stopping():
                for stream in streams:
                    with swallowing("flush the output"):  # a failed flush at exit would change the exit status
                        stream.flush()


def last_words(text: str) -> None:
    """For a process that is about to be ended: no lock is taken, and the cursor that a bar may have hidden is shown."""
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode() + (b"\x1b[?25h" if os.isatty(2) else b""))


def _tolerate(method: Callable[..., object], stream: TextIO, is_stopping: Callable[[], bool], *text: str) -> object:
    try:
        return method(*text)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        if not is_stopping():
            time.sleep(_SIGNAL_LAG_SECONDS)
        if not is_stopping():
            raise
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
    return method(*text)
