"""The debug log, which has each decision and each error that the package keeps from the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import RankFailedError, StalledError

_logger = logging.getLogger("lightning_graceful")
_whereabouts: ContextVar[Callable[[], str] | None] = ContextVar("lightning_graceful_whereabouts", default=None)


@contextmanager
def located_by(whereabouts: Callable[[], str]) -> Iterator[None]:
    """Starts each line from this context with ``whereabouts()``, such as ``rank 0, step 7``."""
    token = _whereabouts.set(whereabouts)
    try:
        yield
    finally:
        _whereabouts.reset(token)


def located(target: Callable[[], object]) -> Callable[[], None]:
    """For a new thread, whose lines then start as those of the current context do."""
    whereabouts = _whereabouts.get()

    def run() -> None:
        _whereabouts.set(whereabouts)
        target()

    return run


def debug(message: str, error: BaseException | None = None) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        whereabouts = _whereabouts.get()
        _logger.debug("%s%s", f"[{whereabouts()}] " if whereabouts else "", message, exc_info=error)


def note_swallowed(error: Exception, what: str) -> None:
    """The first call in a handler that catches any ``Exception``. It raises again what ends the run."""
    if isinstance(error, StalledError | RankFailedError):
        raise error
    debug(f"Could not {what}, and went on.", error)


@contextmanager
def swallowing(what: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """For bookkeeping, which must never fail a run. ``what`` completes "Could not"."""
    try:
        yield
    except kind as error:
        note_swallowed(error, what)
