"""The parts of one call to ``fit``, ``validate``, ``test`` or ``predict``, and its safe points."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, Protocol

from ..configuration import Settings
from ..trainer.hooks import Hooks
from ..trainer.host import Host
from ..trainer.leftovers import Leftovers
from ..trainer.namespace import Namespace
from ..workers.supervision import Workers
from .console import surviving_closed_output
from .peers import Alone, Peers, Point
from .report import NamedStep
from .request import Phase, StopRequest
from .signals import Listener

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# A stop finishes an accumulation that takes no longer than this.
ACCUMULATION_SECONDS = 1.0
# A scheduler signals a job's processes one by one, so a program that reads data can die before we hear why.
_SIGNAL_LAG_SECONDS = 0.1
# A step that fetches its own batches has no safe point inside, and gets this long for one.
_OWN_FETCH_SECONDS = 5.0


class Keeper(Protocol):
    """Saves a stopped run."""

    @property
    def checkpoint(self) -> str | None: ...

    @property
    def will_save(self) -> bool: ...

    @property
    def can_stop_within_accumulation(self) -> bool: ...

    @property
    def awaits_step(self) -> bool:
        """Whether manual optimization has gradients that cannot be saved. The same on all ranks, and soon over."""

    def saving_steps(self, error: BaseException) -> Iterable[NamedStep]: ...


class Run:
    """``trainer/entry.py`` gives it its ``keeper``, and other ``peers`` on a rank. No ``signals``: no safe stops."""

    def __init__(self, trainer: "Trainer", lightning: Namespace, settings: Settings, signals: Collection[int]) -> None:
        self.trainer = trainer
        self.lightning = lightning
        self.settings = settings
        self.host = Host(trainer, lightning)
        self.hooks = Hooks(self.host)
        self.leftovers = Leftovers(self.host)
        # A call from inside a hook is part of the outer run's step: the outer run keeps the signals and stops later.
        self.outer = current_run()
        self.request = StopRequest(self.host.sigterm_exception, self._will_save)
        self.listener: Listener = (
            self.outer.listener if self.outer else Listener(self.request, signals, settings.stop_signals)
        )
        self.workers = Workers(self.request, self.listener, settings, self._while_waiting)
        self.peers: Peers = Alone(self.request)
        self.keeper: Keeper | None = None
        self.progress = 0
        self.has_entered_loops = False
        self.has_stopped_safely = False
        self.is_tuning = False
        self._batch_began = time.perf_counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        request = self.request
        with ExitStack() as undo:
            if self.outer is None:
                undo.enter_context(surviving_closed_output(lambda: request.signal is not None or request.is_ending))
                undo.enter_context(self.listener.listening())
            undo.enter_context(self.workers.watching())
            undo.enter_context(as_current(self))
            yield

    def note_progress(self) -> None:
        self.progress += 1
        if self.outer is not None:
            self.outer.note_progress()

    def _will_save(self) -> bool:
        with suppress(Exception):  # the shutdown asks again, and reports the error
            return self.keeper is not None and self.keeper.will_save
        return False

    def _can_stop_within_accumulation(self) -> bool:
        with suppress(Exception):
            return self.keeper is None or not self.keeper.will_save or self.keeper.can_stop_within_accumulation
        return False

    def _stop_unless_put_off(self) -> None:
        with suppress(Exception):
            if self.keeper is not None and self.keeper.will_save and self.keeper.awaits_step:
                return
        self.stop_safely()

    # Safe points

    @property
    def is_between_hooks(self) -> bool:
        """Loops and loaders that a hook drives by itself have no safe points. The Tuner's do: it undoes their work."""
        return not self.host.is_in_hook or self.is_tuning

    def before_epoch(self) -> None:
        self._batch_began = time.perf_counter()
        if self.peers.is_stop_due(Point.TRAINING):
            self._stop_unless_put_off()

    def before_batch(self) -> None:
        """Every training step pays for this."""
        now, before = time.perf_counter(), self._batch_began
        self._batch_began = now
        if self.request.signal is None and type(self.peers) is Alone:
            return
        if self.peers.is_stop_due(Point.TRAINING, self.host.batches_to_step * (now - before)):
            is_long = self.peers.seconds_to_step > ACCUMULATION_SECONDS
            if not self.host.is_accumulating or (is_long and self._can_stop_within_accumulation()):
                self._stop_unless_put_off()

    def in_evaluation(self, point: Point) -> None:
        is_due = self.is_between_hooks and self.peers.is_stop_due(point)
        if is_due and (not self.host.is_accumulating or self._can_stop_within_accumulation()):
            self._stop_unless_put_off()

    def stop_if_alone(self) -> None:
        """A safe point that other ranks need not have, as while data is replayed."""
        self.note_progress()
        if isinstance(self.peers, Alone) and self.request.signal is not None:
            self.stop_safely()

    def finish(self) -> None:
        """The work is done. A request that came after the last safe point is raised here."""
        self.listener.read()
        if self.peers.is_stop_due_at_the_end():
            self.stop_safely()

    def stop_safely(self) -> NoReturn:
        self.request.enter(Phase.SHIELDED)
        self.has_stopped_safely = not self.is_tuning
        raise self.request.take_exception()

    # Data that does not come

    def blame_stop_for(self, error: Exception) -> None:
        """A signal to the whole job also kills the programs that a dataset runs. Their error is then the stop."""
        request = self.request
        if not self.is_between_hooks or error is request.raised or request.is_ending:
            return
        if request.signal is None:
            time.sleep(_SIGNAL_LAG_SECONDS)
            self.listener.read()
        if request.signal is not None:
            request.note_cause(error)
            if self.peers.have_all_lost_their_batch(error):
                self.stop_safely()
            raise request.take_exception()

    def _while_waiting(self, seconds: float, is_hopeless: bool) -> None:
        """For a worker."""
        request = self.request
        if request.is_ending:
            return
        self.peers.raise_if_abandoned()
        if request.is_urgent:
            raise request.take_exception()
        if request.signal is None:
            return
        if self.is_between_hooks and isinstance(self.peers, Alone):
            # Workers that are merely slow get the time to finish the accumulation.
            if not (self.trainer.training and self.host.is_accumulating) or seconds >= self.settings.worker_timeout:
                self.stop_safely()
        elif is_hopeless or (seconds >= _OWN_FETCH_SECONDS and self.host.does_step_fetch):
            raise request.take_exception()

    def before_worker_start(self) -> None:
        """Starting a row of workers takes long, only to stop them again."""
        # Within an epoch, or before the first step, it is part of fetching a batch and gets a slow worker's time.
        waited = self.request.waited
        if waited >= 0 and (not self.host.is_fetching_for_a_step or waited > self.settings.worker_timeout):
            self._while_waiting(waited, False)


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
