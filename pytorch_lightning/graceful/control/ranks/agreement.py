"""How ranks agree on where to stop, and on who has failed or is behind. No collective is involved.

A stop: each rank votes for the last safe point that it has passed, and holds at its next one. All then stop at the
first point beyond the furthest vote. The votes come from a background thread, so a rank that is blocked in a
collective, waiting for one that holds, votes too. A call that nobody stops ends with the same vote, so that a request
or a failure after the last safe point still reaches everybody. ``trainer.should_stop`` gets a vote of the same kind.

A failure: all ranks answer a roll call. The verdict names the first rank to have failed, or one that does not answer.
A deadline that has passed: each rank says where it is, and the verdict names those that the others wait for.
"""

import math
import threading
import time
from typing import NamedTuple

from ...base.report import Deadline
from .channel import Channel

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
    is_stop: bool = False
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
        if self._is_called and channel.vote(self.topic, self._passed):
            votes = channel.votes(self.topic, Decision).values()
            furthest, slowest = max(vote[:2] for vote in votes), max(vote.seconds_to_step for vote in votes)
            channel.refresh()
            channel.post(f"decision on {self.topic}", (*furthest, slowest, channel.notice("stop", int)))

    def read(self, channel: Channel) -> None:
        self.decision = channel.notice(f"decision on {self.topic}", Decision)


class Agreement:
    """The main thread sets ``position`` and the ``own_*`` fields, and reads the results; another calls ``step``."""

    def __init__(self, channel: Channel, silence_timeout: float) -> None:
        self.channel = channel
        self.stop = Ballot("stop")
        self.should_stop = Ballot("should_stop")
        self.position = SafePointIndex()
        self.own_failure: Failure | None = None
        self.own_should_stop: Ballot | None = None
        self.is_waiting = False
        self.verdict: Failure | None = None
        self.absent: set[int] = set()
        self._silence_timeout = max(silence_timeout, ROLL_CALL_SECONDS)
        self._first_seen: dict[str, float] = {}
        self._beat_at = -math.inf
        self._neighbour = (-1, math.inf)

    def tell(self, signum: int | None, presses: int) -> None:
        if signum is not None:
            self.stop.call()
            self.channel.post("stop", (signum,))
        if presses:
            self.channel.post(f"press {presses}")

    def heard(self) -> tuple[int | None, int]:
        presses = [int(kind.split()[1]) for kind in self.channel.notices if kind.startswith("press")]
        return self.channel.notice("stop", int), max(presses, default=0)

    def report_death(self, rank: int, reason: str) -> None:
        self.channel.post(f"dead {rank}", Failure(rank, reason))

    def step(self) -> None:
        channel, should_stop = self.channel, self.should_stop
        if self.own_should_stop is should_stop:
            channel.post(should_stop.topic)
        if self.own_failure is not None:
            channel.post("failure", self.own_failure)
        for ballot in (self.stop, should_stop):
            ballot.vote(channel)
        channel.refresh()
        if should_stop.topic in channel.notices:
            should_stop.call()
        for ballot in (self.stop, should_stop):
            ballot.read(channel)
        first = channel.notice("failure", Failure)
        deaths = [
            death for kind in channel.notices if kind.startswith("dead") and (death := channel.notice(kind, Failure))
        ]
        self.absent |= {death.rank for death in deaths}
        if (verdict := channel.notice("verdict", Failure)) is not None:
            self.absent |= set(verdict.absent)
            self.verdict = verdict
        elif deaths:
            channel.post("verdict", first if first and not first.may_be_symptom else deaths[0])
        elif first is not None:
            self._judge(first)
        self._check_neighbour()

    def _seconds_since(self, event: str) -> float:
        return time.monotonic() - self._first_seen.setdefault(event, time.monotonic())

    def _is_judge_after(self, roll_call: str) -> bool:
        channel = self.channel
        is_over = self._seconds_since(roll_call) >= ROLL_CALL_SECONDS or channel.count(roll_call) == channel.world_size
        return is_over and channel.claim("verdict")

    def _judge(self, first: Failure) -> None:
        channel, waited = self.channel, self._seconds_since("roll call")
        channel.vote("roll call")
        own = None if first.is_stop else self.own_failure
        if own is not None and channel.vote("failed", (str((own.reason.partition(":")[0], self.position)),)):
            channel.post(
                "verdict", first._replace(is_on_all_ranks=len(set(channel.votes("failed", str).values())) == 1)
            )
        if (first.is_stop or waited >= _ALIKE_SECONDS) and self._is_judge_after("roll call"):
            absent = tuple(sorted(set(range(channel.world_size)) - set(channel.votes("roll call", tuple))))
            blamed = Failure(absent[0], "its process is gone") if absent and first.may_be_symptom else first
            channel.publish("verdict", blamed._replace(absent=absent))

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
        channel.publish("verdict", Failure(behind[0], reason, is_stop=True, deadline=deadline, absent=absent))

    def _check_neighbour(self) -> None:
        """A rank that dies outside a collective would otherwise be waited for without end."""
        now, channel = time.monotonic(), self.channel
        if now - self._beat_at < _BEAT_SECONDS:
            return
        self._beat_at = now
        channel.count(f"beats/{channel.rank}", 1)
        if self.is_waiting:
            neighbour = (channel.rank + 1) % channel.world_size
            beats = channel.count(f"beats/{neighbour}")
            if beats != self._neighbour[0]:
                self._neighbour = (beats, now)
            elif now - self._neighbour[1] > self._silence_timeout:
                self.report_death(neighbour, f"it has not answered for {self._silence_timeout:g} s")
