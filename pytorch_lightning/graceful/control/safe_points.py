"""The places at which a requested stop becomes an exception, and when it is put off to a later one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Protocol

from ..base.clock import perf_counter
from ..base.log import swallowing
from ..base.report import NamedStep
from .host import Host
from .peers import Alone, Peers, Point
from .request import StopRequest

# A stop finishes an accumulation that takes no longer than this.
ACCUMULATION_SECONDS = 1.0


class Keeper(Protocol):
    """Saves a stopped run."""

    checkpoint: str | None

    @property
    def will_save(self) -> bool: ...

    @property
    def can_stop_within_accumulation(self) -> bool: ...

    @property
    def awaits_step(self) -> bool:
        """Whether manual optimization has gradients that cannot be saved. The same on all ranks, and soon over."""

    @property
    def awaits_end_of_validation(self) -> bool:
        """Whether the running validation cannot be taken back, as when a hook has swapped the weights for it."""

    def saving_steps(self, error: BaseException) -> Iterable[NamedStep]: ...


class SafePoints:
    """The ``peers`` say whether a stop is due, and the ``keeper`` whether it could be saved."""

    def __init__(self, host: Host, request: StopRequest) -> None:
        self._host, self._loops, self._request = host, host.loops, request
        self._batch_began = perf_counter()
        self.peers: Peers = Alone(request)
        self.keeper: Keeper | None = None
        self.has_stopped = False
        """At one of them, so that the run can be saved."""
        self.is_tuning = False

    def share_with(self, peers: Peers) -> None:
        self.peers = peers

    def save_with(self, keeper: Keeper) -> None:
        self.keeper = keeper

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """The Tuner runs the loops from inside a hook, and undoes their work. A stop there has nothing to save."""
        self.is_tuning = True
        try:
            yield
        finally:
            self.is_tuning = False

    @property
    def are_open(self) -> bool:
        """Loops and loaders that a hook drives by itself have no safe points, apart from the Tuner's."""
        return self._host.current_hook is None or self.is_tuning

    def before_epoch(self) -> None:
        self._batch_began = perf_counter()
        if self.peers.is_stop_due(Point.TRAINING):
            self._stop_unless_put_off()

    def before_batch(self) -> None:
        """Every training step pays for this."""
        now, before = perf_counter(), self._batch_began
        self._batch_began = now
        if not self._request.is_made and type(self.peers) is Alone:
            return
        if self.peers.is_stop_due(Point.TRAINING, self._loops.batches_to_step * (now - before)):
            is_long = self.peers.seconds_to_step > ACCUMULATION_SECONDS
            if not self._loops.is_accumulating or (is_long and self._can_stop_within_accumulation()):
                self._stop_unless_put_off()

    def in_evaluation(self, point: Point) -> None:
        is_due = self.are_open and self.peers.is_stop_due(point)
        if is_due and (not self._loops.is_accumulating or self._can_stop_within_accumulation()):
            self._stop_unless_put_off()

    def stop_if_alone(self) -> None:
        """A safe point that other ranks need not have, as while data is replayed."""
        if isinstance(self.peers, Alone) and self._request.is_made:
            self.stop()

    def at_the_end(self) -> None:
        if self.peers.is_stop_due_at_the_end():
            self.stop()

    def stop(self) -> NoReturn:
        self._request.shield()
        self.has_stopped = not self.is_tuning
        raise self._request.take_exception()

    # An error of the keeper's shows in the shutdown, which asks again.

    def will_save(self) -> bool:
        with swallowing("tell whether a stop would be saved"):
            return self.keeper is not None and self.keeper.will_save
        return False

    def _can_stop_within_accumulation(self) -> bool:
        with swallowing("tell whether the gradients can be saved"):
            return self.keeper is None or not self.keeper.will_save or self.keeper.can_stop_within_accumulation
        return False

    def stop_if_savable(self) -> None:
        """For a run that waits for a batch, or has lost one."""
        with swallowing("tell whether the stop has to wait for the validation's end"):
            if self.keeper is not None and self.keeper.will_save and self.keeper.awaits_end_of_validation:
                return
        self.stop()

    def _stop_unless_put_off(self) -> None:
        with swallowing("tell whether the stop has to wait for a step"):
            if self.keeper is not None and self.keeper.will_save and self.keeper.awaits_step:
                return
        self.stop_if_savable()
