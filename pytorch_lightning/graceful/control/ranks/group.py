"""The main thread's side of a run on one of several ranks."""

import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from ...base.console import announce
from ...base.errors import FailedElsewhereError, RankFailedError
from ...base.log import note_swallowed, swallowing
from ...base.process import unblock
from ...base.report import Deadline, describe
from ..deadlines import Watchdog
from ..peers import Point
from ..run import Run
from .agreement import END, Agreement, Ballot, Decision, Failure, SafePointIndex
from .channel import Notice
from .children import CHILDREN
from .coordinator import Coordinator
from .handover import Handover
from .mailbox import Mailbox
from .news import News

T = TypeVar("T")


class Group:
    """The ``Peers`` of a rank. One that was spawned or forked has ``news`` from its launcher."""

    def __init__(self, run: Run, watchdog: Watchdog, news: News | None) -> None:
        self._run = run
        self._request = run.request
        self._news = news
        self._coordinator = Coordinator(run, watchdog, news)
        self._readings = self._collections = 0
        self._has_agreed = self._is_apart = False
        self.label = ""
        self.seconds_to_step = 0.0
        # torchrun passes a second Ctrl+C on as SIGTERM.
        self._request.share(self._coordinator.wake, signal.SIGTERM if dist.is_torchelastic_launched() else None)

    @property
    def progress(self) -> int:
        return self._coordinator.progress

    @property
    def _agreement(self) -> Agreement:
        assert self._coordinator.agreement is not None
        return self._coordinator.agreement

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._coordinator.start()
        try:
            yield
        finally:
            self._coordinator.leave()

    def launch(self, work: Callable[[], T]) -> T:
        # Stays shielded until `connect`: a rank that left before could not tell the others.
        if self._news is None:
            return self._run.host.launch(work)
        # After the call it only hands its results over, and torch sends it SIGTERM if another rank has died.
        self._run.listener.ignore_afterwards()
        unblock(self._run.listener.signals)
        return work()

    def connect(self) -> None:
        self._coordinator.connect()
        self.label = f"[rank {self._agreement.channel.rank}] "
        if self._news is not None:
            self._news.note_joined()
        self._request.begin_starting()

    # Working together

    def together(self, step: Callable[[], T]) -> T:
        try:
            result = step()
        except Exception as error:
            note_swallowed(error, "do this rank's part of a common step")
            self._first_failure(describe(error))
            raise
        if (failure := self._first_failure(None)) is not None:
            raise failure
        return result

    def _first_failure(self, own_reason: str | None) -> FailedElsewhereError | None:
        host = self._run.host
        rank = host.minimum(host.world_size if own_reason is None else host.rank)
        if self._coordinator.has_released:  # an aborted reduction returns anything
            self.raise_if_abandoned()
        if rank == host.world_size:
            return None
        return FailedElsewhereError(rank, str(host.broadcast(own_reason, rank)))

    def collect(self, payload: bytes) -> list[bytes]:
        channel = self._agreement.channel
        self._collections += 1
        mailbox = Mailbox(channel, f"collection {self._collections}")

        def send() -> None:
            if channel.rank != 0:
                mailbox.put(payload)

        def receive() -> list[bytes]:
            return [payload, *map(mailbox.get, range(1, channel.world_size))] if channel.rank == 0 else []

        try:
            self.together(send)
            return self.together(receive)
        finally:
            with swallowing("remove this rank's payload from the store"):
                mailbox.remove_own()

    @contextmanager
    def apart(self) -> Iterator[None]:
        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False

    # Stopping together

    def is_stop_due(self, point: Point, seconds_to_step: float = 0) -> bool:
        """A rank counts every safe point, since a request may have reached only the others so far."""
        if self._is_apart:
            return False
        agreement, last = self._agreement, self._agreement.position
        if point is Point.TRAINING:
            agreement.move_to(SafePointIndex(last.point + 1))
        else:
            agreement.move_to(last._replace(batch=last.batch + 1 if point is Point.EVALUATED_BATCH else math.inf))
        self._coordinator.note_position()
        if self._request.is_made or self._coordinator.verdict is not None:
            agreement.stop.call()
        if agreement.stop.try_to_pass(agreement.position, seconds_to_step):
            return False
        return self._await_stop().is_before(agreement.position)

    def is_stop_due_at_the_end(self) -> bool:
        self._agreement.move_to(END)
        self._agreement.stop.try_to_pass(END)
        self._agreement.stop.call()
        return self._await_stop().signal is not None

    def _await_stop(self) -> Decision:
        decision = self._await(self._agreement.stop)
        self.seconds_to_step = decision.seconds_to_step
        if decision.signal is not None:
            self._request.settle_on(decision.signal)
        return decision

    def _await(self, ballot: Ballot) -> Decision:
        self._coordinator.wait_until(lambda: ballot.decision is not None)
        self.raise_if_abandoned()
        assert ballot.decision is not None
        return ballot.decision

    def agree_on_should_stop(self) -> None:
        """Before each place at which the loops read it. A rank that has set it goes on until all can follow."""
        if self._is_apart:
            return
        host, agreement, ballot = self._run.host, self._agreement, self._agreement.should_stop
        self._readings += 1
        self._has_agreed = self._has_agreed and host.should_stop
        if host.should_stop and not self._has_agreed:
            agreement.ask_for_should_stop()
        if not ballot.try_to_pass(SafePointIndex(self._readings)):
            host.should_stop = self._has_agreed = self._await(ballot).is_before(SafePointIndex(self._readings))
            if self._has_agreed:
                agreement.renew_should_stop(self._readings)

    # Failing

    def have_all_lost_their_batch(self, error: Exception) -> bool:
        own = Failure(self._agreement.channel.rank, f"it has lost its batch: {error!r}", has_lost_batch=True)
        return self._await_verdict(own).is_on_all_ranks

    def _await_verdict(self, own: Failure) -> Failure:
        self._agreement.report_failure(own)
        self._coordinator.wait_until(bool)
        assert self._coordinator.verdict is not None
        return self._coordinator.verdict

    def raise_if_abandoned(self) -> None:
        if self._coordinator.verdict is not None:
            raise self._error_for(self._coordinator.verdict)

    def _error_for(self, verdict: Failure) -> BaseException:
        is_stop = (verdict.is_stop or verdict.has_lost_batch) and self._request.is_made
        if is_stop or verdict.deadline is not None:
            return self._request.take_exception()
        return RankFailedError(verdict.rank, verdict.reason)

    def fail(self, error: BaseException) -> BaseException:
        if self._coordinator.agreement is None:
            return error
        if isinstance(error, KeyboardInterrupt):
            self._run.listener.hear(signal.SIGINT)
        rank, reason = self._agreement.channel.rank, describe(error)
        is_stop = error is self._request.raised or isinstance(error, KeyboardInterrupt)
        # gloo reports a lost peer as a bare RuntimeError.
        may_be_symptom = type(error) is RuntimeError or isinstance(error, dist.DistError)
        own = Failure(rank, reason, type(error).__qualname__, is_stop=is_stop, may_be_symptom=may_be_symptom)
        verdict = self._await_verdict(own)
        if is_stop or verdict.is_on_all_ranks or isinstance(error, RankFailedError):
            return error
        if may_be_symptom and (verdict.deadline or (verdict.rank != rank and verdict.reason != reason)):
            return self._error_for(verdict)
        # Now, because a launcher may kill this process before the exception has reached the top.
        announce(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error))}", on_every_rank=True)
        return error

    @property
    def has_failed_alike(self) -> bool:
        """Whether all ranks have had the same error, and can still use their collectives."""
        verdict = self._coordinator.verdict
        return verdict is not None and verdict.is_on_all_ranks and not self._coordinator.has_released

    @property
    def speaks_for_all(self) -> bool:
        """Whether this is the lowest rank that is left."""
        gone = self._agreement.absent | ({0} if self._coordinator.is_store_gone else set())
        return gone.issuperset(range(self._run.host.rank))

    @contextmanager
    def handing_over(self) -> Iterator[Handover]:
        """After a failure. ``rank_timeout`` ends no rank in the middle of it."""
        agreement, presses = self._agreement, self._request.presses
        handover = Handover(agreement.channel, lambda: agreement.absent, lambda: self._request.presses > presses + 1)
        with self._coordinator.saving(), agreement.waiting():
            try:
                yield handover
            finally:
                with swallowing("remove this rank's state from the store"):
                    handover.close()

    def before_release(self, action: Callable[[], None]) -> None:
        self._coordinator.before_release(action)

    def release(self) -> None:
        agreement = self._coordinator.agreement
        if agreement and agreement.channel.has(Notice.OVERDUE) and threading.get_ident() == self._request.thread:
            self._coordinator.wait_until(bool)  # the step has failed because of the verdict, which the report needs
        self._coordinator.release_all()

    def inquire(self, deadline: Deadline) -> bool:
        return self._coordinator.inquire(deadline)

    def abandon(self, is_patient: bool) -> None:
        if is_patient:  # rank 0 would take the store, and under `ddp` the whole job, with it
            self._request.begin_ending()
            self._coordinator.leave()
            CHILDREN.outlast(self._run.settings.rank_timeout)
        CHILDREN.kill()
