"""What a stop does to a run whose next batch is late, or fails."""

import time

from .host import Host
from .peers import Alone
from .request import StopRequest
from .safe_points import SafePoints
from .signals import Listener

# A scheduler signals a job's processes one by one, so a program that reads data can die before we hear why.
_SIGNAL_LAG_SECONDS = 0.1
# A step that fetches its own batches has no safe point inside, and gets this long for one.
_OWN_FETCH_SECONDS = 5.0


class Waiting:
    """A stop that could finish an accumulation gives a worker ``batch_seconds`` for each batch of it."""

    def __init__(
        self, host: Host, request: StopRequest, listener: Listener, points: SafePoints, batch_seconds: float
    ) -> None:
        self._host, self._request, self._listener, self._points = host, request, listener, points
        self._batch_seconds = batch_seconds

    def for_worker(self, seconds: float, is_hopeless: bool) -> None:
        """Raises to end the wait."""
        host, request, points = self._host, self._request, self._points
        if request.is_ending:
            return
        points.peers.raise_if_abandoned()
        request.raise_if_urgent()
        if not request.is_made:
            return
        if points.are_open and isinstance(points.peers, Alone):
            if not (host.is_training and host.loops.is_accumulating) or seconds >= self._batch_seconds:
                points.stop_if_savable()
            if is_hopeless:
                raise request.take_exception()
        elif is_hopeless or (seconds >= _OWN_FETCH_SECONDS and host.does_step_fetch):
            raise request.take_exception()

    def before_worker_start(self) -> None:
        """Starting a row of workers takes long, only to stop them again."""
        # Within an epoch, or before the first step, it is part of fetching a batch and gets a slow worker's time.
        waited = self._request.waited
        if waited >= 0 and (not self._host.loops.is_fetching_for_a_step or waited > self._batch_seconds):
            self.for_worker(waited, False)

    def blame_stop_for(self, error: Exception) -> None:
        """A signal to the whole job also kills the programs that a dataset runs. Their error is then the stop."""
        request, points = self._request, self._points
        if not points.are_open or error is request.raised or request.is_ending:
            return
        if not request.is_made:
            time.sleep(_SIGNAL_LAG_SECONDS)
            self._listener.read()
        if request.is_made:
            request.note_cause(error)
            if points.peers.have_all_lost_their_batch(error):
                points.stop_if_savable()
            raise request.take_exception()
