"""The thread that speaks for one rank, whatever that rank's main thread is doing."""

import itertools
import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ...base.clock import monotonic
from ...base.console import last_words
from ...base.errors import RankFailedError
from ...base.log import debug, located, swallowing
from ...base.process import describe_exit, die_by
from ...base.report import Deadline, describe
from ...base.stacks import is_in_collective, place_of
from ...base.torch_internals.collectives import group_store, release_collectives
from ..deadlines import SAVING_SECONDS, Watchdog
from ..run import Run
from .agreement import ROLL_CALL_SECONDS, Agreement, Failure, Whereabouts
from .channel import Channel, Notice
from .children import CHILDREN
from .connection import Connection, StoreGoneError
from .news import News

_IDLE_POLL_SECONDS = 0.05
_BUSY_POLL_SECONDS = 0.002
# How long a stop waits for the other ranks to turn up, while there is no process group yet.
_RENDEZVOUS_SECONDS = 10.0
_REQUEST_SECONDS = 60.0
_GOODBYE_SECONDS = 2.0
_INFORMING_SECONDS = 0.5


class _Line(NamedTuple):
    connection: Connection
    name: str
    calls: Iterator[int]


# Each new connection makes torch look up a host name, which can take seconds, so calls share one.
_lines: "WeakKeyDictionary[object, _Line]" = WeakKeyDictionary()


class Coordinator:
    def __init__(self, run: Run, watchdog: Watchdog, news: News | None) -> None:
        self._run = run
        self._request = run.request
        self._watchdog = watchdog
        self._news = news
        self._timeout = run.settings.rank_timeout
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # its `put` is safe in a signal handler
        self._changed = threading.Event()
        self._thread: threading.Thread
        self._timer: threading.Timer | None = None
        self._woken_at = -math.inf
        self._left_at = math.inf
        self._exchanges = self._shared_progress = 0
        self._trouble = "the store does not answer"
        self._overdue: Deadline | None = None
        self.has_released = self._must_release_all = self.is_store_gone = False
        self._before_release: list[Callable[[], None]] = []
        self._saving_until = -math.inf
        self.agreement: Agreement | None = None
        self.verdict: Failure | None = None
        self.progress = self._progress_at_position = 0

    # For the other threads

    def start(self) -> None:
        CHILDREN.begin_supervising()
        self._thread = threading.Thread(target=located(self._coordinate), name="lightning-graceful-ranks", daemon=True)
        self._thread.start()

    def connect(self) -> None:
        if dist.group.WORLD not in _lines:
            # Under torchrun the store outlives a restart, and nothing that the ranks inherit tells two lives apart.
            name = self._run.host.broadcast(uuid.uuid4().hex)
            connection = Connection(group_store(), max(self._timeout, _REQUEST_SECONDS))
            _lines[dist.group.WORLD] = _Line(connection, name, itertools.count())
        line = _lines[dist.group.WORLD]
        channel = Channel(line.connection, f"{line.name}/{next(line.calls)}", dist.get_rank(), dist.get_world_size())
        self.agreement = Agreement(channel, self._timeout, self._run.host.collective_timeout)
        with swallowing("tell the other ranks this process's id"):
            self.agreement.introduce()
        self.wake()

    def wake(self) -> None:
        self._wakeups.put(None)

    def wait_until(self, is_true: Callable[[], bool]) -> None:
        """A verdict ends the wait too. If this rank's thread gets no work done, that is the verdict."""
        assert self.agreement is not None
        seen, silence = self._exchanges, 0.0
        with self.agreement.waiting():
            self.wake()
            while self.verdict is None and not is_true():
                self._changed.wait(_IDLE_POLL_SECONDS)
                self._changed.clear()
                seen, silence = self._exchanges, silence + _IDLE_POLL_SECONDS if seen == self._exchanges else 0
                if silence > max(self._timeout, ROLL_CALL_SECONDS):
                    self._conclude(Failure(self.agreement.channel.rank, f"it cannot reach the others: {self._trouble}"))

    def note_position(self) -> None:
        self._progress_at_position = self._run.progress

    def inquire(self, deadline: Deadline) -> bool:
        self._overdue = deadline
        return self.agreement is not None and self.verdict is None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """``rank_timeout`` begins anew when it is over."""
        self._saving_until = monotonic() + SAVING_SECONDS
        try:
            yield
        finally:
            self._saving_until = monotonic()

    def before_release(self, action: Callable[[], None]) -> None:
        self._before_release.append(action)

    def release_all(self) -> None:
        self._must_release_all = True
        self._release()
        self.wake()

    def leave(self) -> None:
        """Wait for the other ranks. Launchers kill the rest once one exits, and rank 0 takes the store with it."""
        self._left_at = monotonic()
        presses = max(self._request.presses, 1)
        self.wake()
        give_up_at = self._left_at + self._timeout + 2 * _GOODBYE_SECONDS
        while self._thread.is_alive() and monotonic() < give_up_at and self._request.presses <= presses:
            self._thread.join(_IDLE_POLL_SECONDS)
        if self._timer is not None:
            self._timer.cancel()
        if self._request.is_ending:
            CHILDREN.dismiss(self._timeout)
            if self.agreement is None:  # they would wait for us to join the process group
                CHILDREN.kill()
        CHILDREN.end_supervising()

    # On its own thread

    @property
    def _is_leaving(self) -> bool:
        return self._left_at != math.inf

    def _coordinate(self) -> None:
        while not (self._is_leaving and (self.agreement is None or monotonic() - self._left_at > self._timeout)):
            try:
                if self._news is not None and self._news.heard()[0]:
                    self._run.listener.hear(*self._news.heard())
                if self.agreement is None:
                    self._await_rendezvous()
                elif self._is_leaving and self._may_leave(self.agreement):
                    return self._say_goodbye(self.agreement)
                else:
                    self._exchange(self.agreement)
                self._exchanges += 1
            except StoreGoneError as error:
                self.is_store_gone = True
                if not self._is_leaving:
                    self._conclude(Failure(0, f"its process, or the store that it hosts, is gone ({error})"))
                    self._release()
                return None
            except Exception as error:  # the next round may go well
                debug("Could not exchange news with the other ranks.", error)
                self._trouble = describe(error)
            self._sleep()
        return None

    def _sleep(self) -> None:
        # Quick while something is going on, and slower the longer nothing does.
        seconds = min(_IDLE_POLL_SECONDS, _BUSY_POLL_SECONDS + (monotonic() - self._woken_at) / 10)
        with suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
            self._woken_at = monotonic()

    def _await_rendezvous(self) -> None:
        """The main thread may be in ``init_process_group``, which nothing interrupts. There is nothing to save yet."""
        request, dead = self._request, CHILDREN.dead()
        if request.is_ending or not (dead or request.waited > _RENDEZVOUS_SECONDS):
            return
        signum = request.signal or next((-code for code in dead.values() if -code in self._run.listener.signals), None)
        if signum is not None:
            CHILDREN.kill()
            die_by(signum)
        rank, code = dead.popitem()
        self._end_process(f"{RankFailedError(rank, describe_exit(code))}, before it had joined the process group.")

    def _exchange(self, agreement: Agreement) -> None:
        channel = agreement.channel
        agreement.tell(self._request.signal, self._request.presses)
        if self._must_release_all:
            channel.post(Notice.RELEASE)
        if self._overdue is not None:
            channel.post(Notice.OVERDUE, (self._overdue,))
        # Looked up before the news: once the ranks have agreed that the call is over, they are free to exit.
        dead = CHILDREN.dead()
        agreement.step()
        decision = agreement.stop.decision
        if decision is None or decision.signal is not None:
            for rank, code in dead.items():
                agreement.report_death(rank, describe_exit(code))
        signum, presses = agreement.heard()
        if signum is not None:
            self._run.listener.hear(signum, presses)
        if self._run.settings.has_deadline:
            self._share_progress(agreement)
        if (deadline := channel.notice(Notice.OVERDUE, str)) is not None and agreement.verdict is None:
            self._answer_inquiry(agreement, cast(Deadline, deadline))
        if agreement.verdict is not None:
            self._conclude(agreement.verdict)
        # A rank that skips part of a hook skips its collectives too.
        if channel.has(Notice.RELEASE) or presses > 1:
            self._release()
        if decision is not None or agreement.should_stop.decision is not None:
            self._changed.set()

    def _share_progress(self, agreement: Agreement) -> None:
        """A rank that waits for a busy one has not stalled."""
        own, self._shared_progress = self._shared_progress, self._run.progress
        self.progress = agreement.channel.count("progress", own != self._shared_progress)

    def _answer_inquiry(self, agreement: Agreement, deadline: Deadline) -> None:
        thread, actions = self._request.thread, self._run.progress - self._progress_at_position
        is_waiting = agreement.is_waiting or is_in_collective(thread)
        agreement.find_laggards(deadline, Whereabouts(is_waiting, *agreement.position, actions, place_of(thread)))
        self._watchdog.show_stacks(deadline)

    def _conclude(self, verdict: Failure) -> None:
        if self.verdict is not None:
            return
        if verdict.deadline is not None:
            self._watchdog.force(verdict.deadline, verdict.reason)
            self._end_frozen(verdict.absent)
        debug(f"The ranks' verdict is {verdict}.")
        self.verdict = verdict
        self._timer = threading.Timer(self._timeout, located(lambda: self._pass_rank_timeout(verdict)))
        self._timer.name, self._timer.daemon = "lightning-graceful-timeout", True
        self._timer.start()
        if not verdict.is_on_all_ranks:
            with swallowing("wait until the other ranks know the verdict"):
                self._await_informed()
            self._release()
        self._changed.set()

    def _await_informed(self) -> None:
        """A rank whose reduction ended early, and without an error, would otherwise step on half a sum."""
        if (agreement := self.agreement) is None or agreement.verdict is None:
            return
        channel, deadline = agreement.channel, monotonic() + _INFORMING_SECONDS
        channel.vote("informed")
        while channel.turnout("informed") < channel.world_size - len(agreement.absent) and monotonic() < deadline:
            time.sleep(_IDLE_POLL_SECONDS / 5)

    def _end_frozen(self, ranks: Collection[int]) -> None:
        """A rank that does not answer may never have heard of the stop, so its own deadline has not begun."""
        if self._news is None:
            CHILDREN.end_frozen(ranks)
        else:
            self._news.note_frozen(rank in ranks for rank in self._run.host.local_ranks)

    def _release(self) -> None:
        if not self.has_released:
            self.has_released = True
            for action in self._before_release:
                with swallowing("prepare for the abort of the collectives"):
                    action()
            release_collectives()

    def _pass_rank_timeout(self, verdict: Failure) -> None:
        while not self._is_leaving and monotonic() < self._saving_until + self._timeout:
            time.sleep(_IDLE_POLL_SECONDS)
        if self._is_leaving and self._saving_until != -math.inf:
            return
        self._release()
        is_orderly = verdict.is_on_all_ranks or verdict.is_stop or self._run.safe_points.has_stopped
        if not self._is_leaving and not (is_orderly and self._request.is_ending):
            late = f"This rank has not shut down within rank_timeout ({self._timeout:g} s)"
            self._end_process(f"{RankFailedError(verdict.rank, verdict.reason)}\n{late}, and is ended.")

    def _end_process(self, message: str) -> None:
        last_words(message)
        self._run.workers.kill()
        CHILDREN.kill()
        os._exit(1)

    def _may_leave(self, agreement: Agreement) -> bool:
        if not self._request.is_ending:
            return True
        agreement.channel.vote("left")
        return agreement.channel.turnout("left") >= agreement.channel.world_size - len(agreement.absent)

    def _say_goodbye(self, agreement: Agreement) -> None:
        # A rank that finds the store gone takes that for a failure, so a finished run gives it all the time.
        patience = _GOODBYE_SECONDS + (0 if self._request.is_ending else self._timeout)
        channel, deadline = agreement.channel, monotonic() + patience
        channel.vote("gone")
        present = channel.world_size - len(agreement.absent)
        while channel.rank == 0 and channel.turnout("gone") < present and monotonic() < deadline:
            time.sleep(_BUSY_POLL_SECONDS)
