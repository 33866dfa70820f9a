"""The thread that speaks for one rank, whatever that rank's main thread is doing."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ..stopping.console import last_words
from ..stopping.process import die_by
from ..stopping.run import Run
from .agreement import Agreement, Failure
from .board import Board, group_stores
from .children import CHILDREN, describe_exit
from .collectives import release_collectives
from .errors import RankFailedError

_IDLE_POLL_SECONDS = 0.05
_BUSY_POLL_SECONDS = 0.002
# How long a stop waits for the other ranks to turn up, while there is no process group yet.
_RENDEZVOUS_SECONDS = 10.0
_CONNECT_SECONDS = 60.0
_GOODBYE_SECONDS = 2.0


class Coordinator:
    def __init__(self, run: Run, launcher_news: Any) -> None:
        self._run = run
        self._launcher_news = launcher_news
        self._timeout = run.settings.rank_timeout
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # its `put` is safe in a signal handler
        self._thread = threading.Thread(target=self._coordinate, name="lightning-graceful-ranks", daemon=True)
        self._deadline: threading.Timer | None = None
        self._woken_at = -math.inf
        self._left_at = math.inf
        self._has_released = False
        self._store: Any = None
        self.agreement: Agreement | None = None
        self.verdict: Failure | None = None
        self.has_failed_step = False
        self.changed = threading.Event()

    def start(self) -> None:
        CHILDREN.is_supervised = True
        self._thread.start()

    def connect(self) -> None:
        # The reference keeps the server up, even if a hook destroys the process group.
        self._store, connection = group_stores(max(self._timeout, _CONNECT_SECONDS))
        self.agreement = Agreement(Board(connection, dist.get_rank(), dist.get_world_size()), self._timeout)
        self.wake()

    def wake(self) -> None:
        self._wakeups.put(None)

    def leave(self) -> None:
        """Wait for the other ranks. Launchers kill the rest once one exits, and rank 0 takes the store with it."""
        self._left_at = time.monotonic()
        presses = max(self._run.request.presses, 1)
        self.wake()
        give_up_at = self._left_at + self._timeout + 2 * _GOODBYE_SECONDS
        while self._thread.is_alive() and time.monotonic() < give_up_at and self._run.request.presses <= presses:
            self._thread.join(_IDLE_POLL_SECONDS)
        if self._deadline is not None:
            self._deadline.cancel()
        if self._run.request.ending:
            CHILDREN.dismiss(self._timeout)
            if self.agreement is None:  # they would wait for us to join the process group
                CHILDREN.kill()
        CHILDREN.is_supervised = False

    @property
    def _is_leaving(self) -> bool:
        return self._left_at != math.inf

    def _coordinate(self) -> None:
        while self.agreement is None:
            if self._is_leaving:
                return
            self._await_rendezvous()
            self._sleep()
        agreement = self.agreement
        try:
            while not (self._is_leaving and self._may_leave(agreement)):
                self._exchange(agreement)
                self._sleep()
            self._say_goodbye(agreement)
        except RuntimeError as error:  # torch's store errors all derive from it
            if not self._is_leaving:
                first_line = str(error).partition("\n")[0]
                self._conclude(Failure(0, f"its process, or the store that it hosts, is gone ({first_line})"))
                self.release()

    def _sleep(self) -> None:
        # Quick while something is going on, and slower the longer nothing does.
        seconds = min(_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS + (time.monotonic() - self._woken_at) / 10)
        with suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
            self._woken_at = time.monotonic()

    def _hear_launcher(self) -> None:
        if self._launcher_news is not None and self._launcher_news[0]:
            self._run.listener.hear(*self._launcher_news)

    def _await_rendezvous(self) -> None:
        """The main thread may be in ``init_process_group``, which nothing interrupts. There is nothing to save yet."""
        self._hear_launcher()
        stop, dead = self._run.request, CHILDREN.dead()
        if stop.ending or not (dead or stop.waited > _RENDEZVOUS_SECONDS):
            return
        signum = stop.signal or next((-code for code in dead.values() if -code in self._run.listener.signals), None)
        if signum is not None:
            CHILDREN.kill()
            die_by(signum)
        rank, code = dead.popitem()
        self._end_process(f"{RankFailedError(rank, describe_exit(code))}, before it had joined the process group.")

    def _exchange(self, agreement: Agreement) -> None:
        stop, board = self._run.request, agreement.board
        self._hear_launcher()
        is_holding = stop.signal is not None
        agreement.tell(stop.signal, stop.presses)
        if self.has_failed_step:
            board.post("failed step", None)
        # Looked up before the news: once the ranks have agreed that the call is over, they are free to exit.
        dead = CHILDREN.dead()
        agreement.step(is_holding)
        for rank, code in dead.items() if agreement.target is None or agreement.signum is not None else ():
            agreement.report_death(rank, describe_exit(code))
        signum, presses = agreement.heard()
        if signum is not None:
            self._run.listener.hear(signum, presses)
        if agreement.verdict is not None:
            self._conclude(agreement.verdict)
        # A rank that skips part of a hook skips its collectives too.
        if "failed step" in board.notices or presses > 1:
            self.release()
        if agreement.target is not None:
            self.changed.set()

    def _conclude(self, verdict: Failure) -> None:
        if self.verdict is not None:
            return
        self.verdict = verdict
        self._deadline = threading.Timer(self._timeout, self._pass_deadline, [verdict])
        self._deadline.daemon = True
        self._deadline.start()
        if not verdict.is_on_all_ranks:
            self.release()
        self.changed.set()

    def release(self) -> None:
        if not self._has_released:
            self._has_released = True
            release_collectives(getattr(self._store, "port", None))

    def _pass_deadline(self, verdict: Failure) -> None:
        self.release()
        is_orderly = verdict.is_on_all_ranks or verdict.is_stop or self._run.has_stopped_safely
        if not self._is_leaving and not (is_orderly and self._run.request.ending):
            late = f"This rank has not shut down within rank_timeout ({self._timeout:g} s)"
            self._end_process(f"{RankFailedError(verdict.rank, verdict.reason)}\n{late}, and is ended.")

    def _end_process(self, message: str) -> None:
        last_words(message)
        self._run.workers.kill()
        CHILDREN.kill()
        os._exit(1)

    def _may_leave(self, agreement: Agreement) -> bool:
        if not self._run.request.ending or time.monotonic() - self._left_at > self._timeout:
            return True
        agreement.board.vote("left", None)
        return agreement.board.count("left") >= agreement.board.world_size - len(agreement.absent)

    def _say_goodbye(self, agreement: Agreement) -> None:
        # A rank that finds the store gone takes that for a failure, so a finished run gives it all the time.
        patience = _GOODBYE_SECONDS + (0 if self._run.request.ending else self._timeout)
        board, deadline = agreement.board, time.monotonic() + patience
        gone = board.count("gone", 1)
        while board.rank == 0 and gone < board.world_size - len(agreement.absent) and time.monotonic() < deadline:
            time.sleep(_BUSY_POLL_SECONDS)
            gone = board.count("gone")

    def wait_until(self, is_true: Callable[[], bool]) -> None:
        """For the main thread."""
        assert self.agreement is not None
        self.agreement.is_waiting = True
        self.wake()
        try:
            while not is_true():
                self.changed.wait(_IDLE_POLL_SECONDS)
                self.changed.clear()
        finally:
            self.agreement.is_waiting = False
