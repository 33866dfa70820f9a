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

from ..stopping.report import Deadline
from .board import Board

# Ranks that run into the same error get this long to do so, since their process group is then still good.
_ALIKE_SECONDS = 1.5
ROLL_CALL_SECONDS = 3.0
_BEAT_SECONDS = 1.0


class Position(NamedTuple):
    """Counts the safe points of training, each evaluation as one; then the batches inside that evaluation."""

    point: float = 0
    batch: float = 0


END = Position(math.inf)


class Decision(NamedTuple):
    point: float
    batch: float
    seconds_to_step: float
    signal: int | None = None

    def is_before(self, position: Position) -> bool:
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


class Meeting:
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

    def try_to_pass(self, position: Position, seconds_to_step: float = 0) -> bool:
        """For the main thread, which has to wait for the decision otherwise."""
        with self._lock:
            if not self._is_called:
                self._passed = Decision(*position, seconds_to_step)
            return not self._is_called

    def vote(self, board: Board) -> None:
        if self._is_called and board.vote(self.topic, self._passed):
            votes = board.votes(self.topic, Decision).values()
            furthest, slowest = max(vote[:2] for vote in votes), max(vote.seconds_to_step for vote in votes)
            board.refresh()
            board.post(f"decision on {self.topic}", (*furthest, slowest, board.notice("stop", int)))

    def read(self, board: Board) -> None:
        self.decision = board.notice(f"decision on {self.topic}", Decision)


class Agreement:
    """The main thread sets ``position`` and the ``own_*`` fields, and reads the results; another calls ``step``."""

    def __init__(self, board: Board, silence_timeout: float) -> None:
        self.board = board
        self.stop = Meeting("stop")
        self.should_stop = Meeting("should_stop")
        self.position = Position()
        self.own_failure: Failure | None = None
        self.own_should_stop: Meeting | None = None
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
            self.board.post("stop", (signum,))
        if presses:
            self.board.post(f"press {presses}")

    def heard(self) -> tuple[int | None, int]:
        presses = [int(kind.split()[1]) for kind in self.board.notices if kind.startswith("press")]
        return self.board.notice("stop", int), max(presses, default=0)

    def report_death(self, rank: int, reason: str) -> None:
        self.board.post(f"dead {rank}", Failure(rank, reason))

    def step(self) -> None:
        board, should_stop = self.board, self.should_stop
        if self.own_should_stop is should_stop:
            board.post(should_stop.topic)
        if self.own_failure is not None:
            board.post("failure", self.own_failure)
        for meeting in (self.stop, should_stop):
            meeting.vote(board)
        board.refresh()
        if should_stop.topic in board.notices:
            should_stop.call()
        for meeting in (self.stop, should_stop):
            meeting.read(board)
        first = board.notice("failure", Failure)
        deaths = [death for kind in board.notices if kind.startswith("dead") and (death := board.notice(kind, Failure))]
        self.absent |= {death.rank for death in deaths}
        if (verdict := board.notice("verdict", Failure)) is not None:
            self.absent |= set(verdict.absent)
            self.verdict = verdict
        elif deaths:
            board.post("verdict", first if first and not first.may_be_symptom else deaths[0])
        elif first is not None:
            self._judge(first)
        self._check_neighbour()

    def _seconds_since(self, event: str) -> float:
        return time.monotonic() - self._first_seen.setdefault(event, time.monotonic())

    def _is_judge_after(self, roll_call: str) -> bool:
        board = self.board
        is_over = self._seconds_since(roll_call) >= ROLL_CALL_SECONDS or board.count(roll_call) == board.world_size
        return is_over and board.claim("verdict")

    def _judge(self, first: Failure) -> None:
        board, waited = self.board, self._seconds_since("roll call")
        board.vote("roll call")
        own = None if first.is_stop else self.own_failure
        if own is not None and board.vote("failed", (str((own.reason.partition(":")[0], self.position)),)):
            board.post("verdict", first._replace(is_on_all_ranks=len(set(board.votes("failed", str).values())) == 1))
        if (first.is_stop or waited >= _ALIKE_SECONDS) and self._is_judge_after("roll call"):
            absent = tuple(sorted(set(range(board.world_size)) - set(board.votes("roll call", tuple))))
            blamed = Failure(absent[0], "its process is gone") if absent and first.may_be_symptom else first
            board.publish("verdict", blamed._replace(absent=absent))

    def find_laggards(self, deadline: Deadline, own: Whereabouts) -> None:
        board = self.board
        board.vote("whereabouts", own)
        if not self._is_judge_after("whereabouts"):
            return
        votes = board.votes("whereabouts", Whereabouts)
        absent = tuple(sorted(set(range(board.world_size)) - set(votes)))
        least = min(vote[:-1] for vote in votes.values())
        behind = absent or sorted(rank for rank, vote in votes.items() if vote[:-1] == least)
        who = f"rank {behind[0]} is" if len(behind) == 1 else f"ranks {', '.join(map(str, behind[:8]))} are"
        more = f" (and {len(behind) - 8} more)" if len(behind) > 8 else ""
        reason = f"{who} behind{more}, " + ("with no answer" if absent else f"at {votes[behind[0]].place}")
        board.publish("verdict", Failure(behind[0], reason, is_stop=True, deadline=deadline, absent=absent))

    def _check_neighbour(self) -> None:
        """A rank that dies outside a collective would otherwise be waited for without end."""
        now, board = time.monotonic(), self.board
        if now - self._beat_at < _BEAT_SECONDS:
            return
        self._beat_at = now
        board.count(f"beats/{board.rank}", 1)
        if self.is_waiting:
            neighbour = (board.rank + 1) % board.world_size
            beats = board.count(f"beats/{neighbour}")
            if beats != self._neighbour[0]:
                self._neighbour = (beats, now)
            elif now - self._neighbour[1] > self._silence_timeout:
                self.report_death(neighbour, f"it has not answered for {self._silence_timeout:g} s")
