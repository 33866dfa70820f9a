"""The parts of one call to ``fit``, ``validate``, ``test`` or ``predict``."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from ..base.console import surviving_closed_output
from ..base.log import located_by
from ..base.settings import Settings
from .host import Cleanup, Host, ShutdownHooks
from .peers import Peers
from .request import StopRequest
from .safe_points import Keeper, SafePoints
from .signals import Listener
from .waiting import Waiting
from .workers.supervision import WorkerSupervisor


class Run:
    """Without ``signals`` it has no safe stops. Its safe points may be given a keeper, and on a rank peers."""

    def __init__(
        self, host: Host, hooks: ShutdownHooks, leftovers: Cleanup, settings: Settings, signals: Collection[int]
    ) -> None:
        self.host = host
        self.hooks = hooks
        self.leftovers = leftovers
        self.settings = settings
        # A call from inside a hook is part of the outer run's step: the outer run keeps the signals and stops later.
        self.outer = current_run()
        self.request = StopRequest(self.host.sigterm_exception, lambda: self.safe_points.will_save())
        self.listener: Listener = (
            self.outer.listener if self.outer else Listener(self.request, signals, settings.stop_signals)
        )
        self.safe_points: SafePoints = SafePoints(self.host, self.request)
        self.waiting = Waiting(
            self.host, self.request, self.listener, self.safe_points, settings.worker_waits.for_batch
        )
        self.workers = WorkerSupervisor(self.request, self.listener, settings, self.waiting.for_worker)
        self.progress = 0

    @property
    def peers(self) -> Peers:
        return self.safe_points.peers

    @property
    def keeper(self) -> Keeper | None:
        return self.safe_points.keeper

    @contextmanager
    def active(self) -> Iterator[None]:
        request = self.request
        with ExitStack() as undo:
            undo.enter_context(located_by(lambda: f"rank {self.host.rank}, step {self.host.step}"))
            if self.outer is None:
                undo.enter_context(surviving_closed_output(lambda: request.is_made or request.is_ending))
                undo.enter_context(self.listener.listening())
            undo.enter_context(self.workers.watching())
            undo.enter_context(as_current(self))
            yield

    def note_progress(self) -> None:
        self.progress += 1
        if self.outer is not None:
            self.outer.note_progress()


_current: ContextVar[Run | None] = ContextVar("lightning_graceful_run", default=None)
current_run = _current.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _current.set(None))


@contextmanager
def as_current(run: Run | None) -> Iterator[None]:
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
