"""Protects what a finished run exported from the ``on_train_end`` of a run that was stopped or has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...base.console import announce
from ...storage.kept_copies import KeptCopies
from ...storage.native_writers import report_native_writes
from ...storage.watching import watching


@contextmanager
def keeping_replaced_files(since: float) -> Iterator[None]:
    """Keeps a copy of each file from before ``since``, a ``time.time()``, that the body replaces, and says so."""
    copies, has_succeeded = KeptCopies(since), False
    report_native_writes()
    try:
        with watching(copies.before_change):
            yield
        has_succeeded = True
    finally:
        if kept := copies.settle(has_succeeded=has_succeeded):
            others = f", and {len(kept) - 1} more in the same way" if len(kept) > 1 else ""
            announce(
                f"on_train_end replaced {kept[0].original}, though training did not finish."
                f" Kept the earlier one as {kept[0].copy}{others}.",
                on_every_rank=True,
            )
