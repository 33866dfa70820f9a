"""Writes to the user's terminal around progress bars, and carries on when the terminal is gone."""

import errno
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only
from tqdm import tqdm

# A closing terminal or a dying `tee` breaks the stream a moment before the signal gets to us.
_SIGNAL_LAG_SECONDS = 0.5


def announce(text: str, on_every_rank: bool = False) -> None:
    """Print a line above the progress bar."""
    if not on_every_rank and getattr(rank_zero_only, "rank", 0) != 0:
        return
    with suppress(Exception):
        if hasattr(sys.stderr, "rich_proxied_file"):  # Rich would break a long path into pieces
            sys.modules["rich"].get_console().print(text, soft_wrap=True, markup=False, highlight=False, emoji=False)
            return
        with tqdm.external_write_mode(file=sys.stderr):
            sys.stderr.write(text + "\n")
            sys.stderr.flush()


def is_notebook_kernel() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and multiprocessing.parent_process() is None


@contextmanager
def surviving_closed_output(is_stopping: Callable[[], bool]) -> Iterator[None]:
    """Discard output that has nowhere to go once the run is stopping.

    Otherwise the progress bar's next write would turn the stop into an error, and nothing would be saved. Bars keep
    their own reference to the stream, so the stream's methods are shadowed in place.
    """
    shadowed = []
    for stream in (sys.stdout, sys.stderr):
        for name in ("write", "flush"):
            with suppress(AttributeError, TypeError):
                if name not in vars(stream):
                    setattr(stream, name, partial(_tolerate, getattr(stream, name), stream, is_stopping))
                    shadowed.append((stream, name))
    try:
        yield
    finally:
        for stream, name in shadowed:
            if name == "flush" and is_stopping():
                with suppress(OSError, ValueError):  # a failed flush at exit would change the exit status
                    stream.flush()
            vars(stream).pop(name, None)


def _tolerate(method: Callable[..., Any], stream: Any, is_stopping: Callable[[], bool], *text: str) -> Any:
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
