"""The way into and out of every Trainer call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from ..base.settings import OnInterrupt
from .deadlines import Watchdog
from .run import Run
from .shutdown import Shutdown, make_report

T = TypeVar("T")
# Set on the exception of a stop at a safe point, whose place is not worth showing.
AT_SAFE_POINT = "_graceful_at_safe_point"


def perform_call(run: Run, watchdog: Watchdog, work: Callable[[], T]) -> T | None:
    """Do ``work``. If it is stopped or fails, shut down and raise the exception that it ended with."""
    with interrupt_policy("raise" if run.outer else run.settings.on_interrupt):
        with run.active(), nullcontext() if run.outer else watchdog.watching(), run.peers.joined():
            try:
                result = _work(run, work)
            except BaseException as error:
                if run.safe_points.has_stopped and error is run.request.raised:
                    setattr(error, AT_SAFE_POINT, True)
                Shutdown(run, error).perform()
                raise
        if run.request.is_made:  # it came while the handlers were being put back
            run.host.set_status("interrupted")
            run.host.store_report(make_report(run.host, run.request, late := run.request.take_exception()))
            raise late
        run.host.store_report(make_report(run.host, run.request))
        return result
    return None


@contextmanager
def interrupt_policy(policy: OnInterrupt) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if policy == "raise":
            raise
        if policy == "exit":
            raise SystemExit(1) from None


def _work(run: Run, work: Callable[[], T]) -> T | None:
    try:
        try:
            run.host.set_received_sigterm(False)
            result = run.peers.launch(lambda: run.host.let_tuner_exit(work))
            run.listener.read()  # a request that came after the last safe point is raised here
            run.safe_points.at_the_end()
            return result
        finally:
            run.request.shield()
    except BaseException as error:
        run.request.begin_ending()
        explained = error if run.safe_points.has_stopped else run.peers.fail(error)
        if explained is error:
            raise
        raise explained from error
