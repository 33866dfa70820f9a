"""How ranks agree on where to stop, and on who has failed or is behind. No collective is involved.

A stop: each rank votes for the last safe point that it has passed, and holds at its next one. All then stop at the
first point beyond the furthest vote. The votes come from a background thread, so a rank that is blocked in a
collective, waiting for one that holds, votes too. A call that nobody stops ends with the same vote, so that a request
or a failure after the last safe point still reaches everybody. ``trainer.should_stop`` gets a vote of the same kind.

A failure: all ranks answer a roll call. The verdict names the first rank to have failed, or one that does not answer.
A deadline that has passed: each rank says where it is, and the verdict names those that the others wait for.
"""

import json
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...base.clock import monotonic
from ...base.process import has_exited, pid_scope
from ...base.report import Deadline
from .channel import Channel, Notice

# Ranks that run into the same error get this long to do so, since their process group is then still good.
_ALIKE_SECONDS = 1.5
ROLL_CALL_SECONDS = 3.0
_BEAT_SECONDS = 1.0


class SafePointIndex(NamedTuple):
    """Counts the safe points of training, each evaluation as one; then the batches inside that evaluation."""

    point: float = 0
    batch: float = 0


END = SafePointIndex(math.inf)


class Decision(NamedTuple):
    point: float
    batch: float
    seconds_to_step: float
    signal: int | None = None

    def is_before(self, position: SafePointIndex) -> bool:
        return (self.point, self.batch) < position


class Failure(NamedTuple):
    rank: int
    reason: str
    error_type: str = ""
    is_stop: bool = False
    has_lost_batch: bool = False
    may_be_symptom: bool = False
    is_on_all_ranks: bool = False
    deadline: Deadline | None = None
    absent: tuple[int, ...] = ()


class Whereabouts(NamedTuple):
    """Of two ranks, the smaller is behind."""

    is_waiting: bool
    point: float
    batch: float
    actions: int
    place: str


class Ballot:
    """The vote on where to stop. Once it is called, this rank's vote stands."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self._lock = threading.Lock()
        self._passed = Decision(0, 0, 0)
        self._is_called = False
        self.decision: Decision | None = None

    def call(self) -> None:
        with self._lock:
            self._is_called = True

    def try_to_pass(self, position: SafePointIndex, seconds_to_step: float = 0) -> bool:
        """For the main thread, which has to wait for the decision otherwise."""
        with self._lock:
            if not self._is_called:
                self._passed = Decision(*position, seconds_to_step)
            return not self._is_called

    def vote(self, channel: Channel) -> None:
        if self._is_called and self.decision is None and channel.vote(self.topic, self._passed):
            votes = channel.votes(self.topic, Decision).values()
            furthest, slowest = max(vote[:2] for vote in votes), max(vote.seconds_to_step for vote in votes)
            channel.refresh()
            channel.post(Notice.DECISION, (*furthest, slowest, channel.notice(Notice.STOP, int)), self.topic)

    def read(self, channel: Channel) -> None:
        self.decision = channel.notice(Notice.DECISION, Decision, self.topic)


class Agreement:
    """The main thread says where it is and what it wants, and reads the results. Another thread calls ``step``.

    A rank that is silent gets ``collective_timeout``, or ``rank_timeout`` while a stop or a failure is under way.
    """

    def __init__(self, channel: Channel, rank_timeout: float, collective_timeout: float = math.inf) -> None:
        self.channel = channel
        self.stop = Ballot("stop")
        self.should_stop = Ballot("should_stop")
        self.position = SafePointIndex()
        self.is_waiting = False
        self.verdict: Failure | None = None
        self.absent: set[int] = set()
        self._own_failure: Failure | None = None
        self._own_should_stop: Ballot | None = None
        self._rank_timeout = max(rank_timeout, ROLL_CALL_SECONDS)
        self._collective_timeout = max(collective_timeout, self._rank_timeout)
        self._first_seen: dict[str, float] = {}
        self._beat_at = -math.inf
        self._neighbour_beats, self._neighbour_heard_at = -1, math.inf
        self._pid_scope = pid_scope()

    # For the main thread

    def introduce(self) -> None:
        """Lets a rank on the same machine look this process up."""
        self.channel.put(f"processes/{self.channel.rank}", json.dumps([self._pid_scope, os.getpid()]).encode())

    def move_to(self, position: SafePointIndex) -> None:
        self.position = position

    def report_failure(self, failure: Failure) -> None:
        self._own_failure = self._own_failure or failure

    def ask_for_should_stop(self) -> None:
        self.should_stop.call()
        self._own_should_stop = self.should_stop

    def renew_should_stop(self, reading: int) -> None:
        """The user's code may take it back, and set it again later."""
        following = Ballot(f"should_stop after {reading}")
        following.try_to_pass(SafePointIndex(reading))
        self.should_stop = following

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False

    # For the other thread

    def tell(self, signum: int | None, presses: int) -> None:
        if signum is not None:
            self.stop.call()
            self.channel.post(Notice.STOP, (signum,))
        if presses:
            self.channel.post(Notice.PRESS, (presses,), presses)

    def heard(self) -> tuple[int | None, int]:
        return self.channel.notice(Notice.STOP, int), max(self.channel.notices(Notice.PRESS, int), default=0)

    def report_death(self, rank: int, reason: str) -> None:
        self.channel.post(Notice.DEATH, Failure(rank, reason), rank)

    def step(self) -> None:
        channel, should_stop = self.channel, self.should_stop
        self._beat()
        if self._own_should_stop is should_stop:
            channel.post(Notice.BALLOT, subject=should_stop.topic)
        if self._own_failure is not None:
            channel.post(Notice.FAILURE, self._own_failure)
        for ballot in (self.stop, should_stop):
            ballot.vote(channel)
        channel.refresh()
        if channel.has(Notice.BALLOT, should_stop.topic):
            should_stop.call()
        for ballot in (self.stop, should_stop):
            ballot.read(channel)
        first, deaths = channel.notice(Notice.FAILURE, Failure), channel.notices(Notice.DEATH, Failure)
        self.absent |= {death.rank for death in deaths}
        if (verdict := channel.notice(Notice.VERDICT, Failure)) is not None:
            self.absent |= set(verdict.absent)
            self.verdict = verdict
        elif deaths:
            channel.post(Notice.VERDICT, first if first and not first.may_be_symptom else deaths[0])
        elif first is not None:
            self._judge(first)

    def _seconds_since(self, event: str) -> float:
        return monotonic() - self._first_seen.setdefault(event, monotonic())

    def _is_judge_after(self, roll_call: str) -> bool:
        channel = self.channel
        is_late = self._seconds_since(roll_call) >= ROLL_CALL_SECONDS
        is_over = is_late or channel.turnout(roll_call) == channel.world_size
        return is_over and channel.claim(Notice.VERDICT)

    def _judge(self, first: Failure) -> None:
        channel, waited = self.channel, self._seconds_since("roll call")
        channel.vote("roll call")
        own = None if first.is_stop else self._own_failure
        if own is not None and channel.vote("failed", (own.error_type, own.has_lost_batch, *self.position)):
            kinds = set(channel.votes("failed", lambda *fields: fields).values())
            channel.post(Notice.VERDICT, first._replace(is_on_all_ranks=len(kinds) == 1))
        if (first.is_stop or waited >= _ALIKE_SECONDS) and self._is_judge_after("roll call"):
            absent = tuple(sorted(set(range(channel.world_size)) - set(channel.votes("roll call", tuple))))
            blamed = Failure(absent[0], "its process is gone") if absent and first.may_be_symptom else first
            channel.publish(Notice.VERDICT, blamed._replace(absent=absent))

    def find_laggards(self, deadline: Deadline, own: Whereabouts) -> None:
        channel = self.channel
        channel.vote("whereabouts", own)
        if not self._is_judge_after("whereabouts"):
            return
        votes = channel.votes("whereabouts", Whereabouts)
        absent = tuple(sorted(set(range(channel.world_size)) - set(votes)))
        least = min(vote[:-1] for vote in votes.values())
        behind = absent or sorted(rank for rank, vote in votes.items() if vote[:-1] == least)
        who = f"rank {behind[0]} is" if len(behind) == 1 else f"ranks {', '.join(map(str, behind[:8]))} are"
        more = f" (and {len(behind) - 8} more)" if len(behind) > 8 else ""
        reason = f"{who} behind{more}, " + ("with no answer" if absent else f"at {votes[behind[0]].place}")
        channel.publish(Notice.VERDICT, Failure(behind[0], reason, is_stop=True, deadline=deadline, absent=absent))

    def _beat(self) -> None:
        now, channel = monotonic(), self.channel
        if now - self._beat_at < _BEAT_SECONDS:
            return
        self._beat_at = now
        channel.count(f"beats/{channel.rank}", 1)
        if self.is_waiting:
            self._check_neighbour((channel.rank + 1) % channel.world_size, now)

    def _check_neighbour(self, rank: int, now: float) -> None:
        """A rank that dies outside a collective would otherwise be waited for without end.

        Silence alone does not show that: a rank whose main thread holds the GIL is silent too.
        """
        channel = self.channel
        if (beats := channel.count(f"beats/{rank}")) != self._neighbour_beats:
            self._neighbour_beats, self._neighbour_heard_at = beats, now
        silence = now - self._neighbour_heard_at
        is_ending = channel.has(Notice.STOP) or channel.has(Notice.FAILURE)
        limit = self._rank_timeout if is_ending else self._collective_timeout
        if silence > limit:
            self.report_death(rank, f"it has not answered for {limit:g} s")
        elif silence > _BEAT_SECONDS and self._has_exited(rank):
            self.report_death(rank, "its process is gone")

    def _has_exited(self, rank: int) -> bool:
        if (introduction := self.channel.get_if_there(f"processes/{rank}")) is None:
            return False
        scope, pid = json.loads(introduction)
        return scope is not None and scope == self._pid_scope and has_exited(pid)
