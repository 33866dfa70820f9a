"""How ranks agree on where to stop, and on who has failed. No collective is involved.

A stop: each rank votes for the last safe point that it has passed, and holds at its next one. All then stop at the
first point beyond the furthest vote. The votes come from a background thread, so a rank that is blocked in a
collective, waiting for one that holds, votes too. A call that nobody stops ends with the same vote, so that a request
or a failure after the last safe point still reaches everybody.

A failure: all ranks answer a roll call. The verdict names the first rank to have failed, or one that does not answer.
"""

import math
import threading
import time
from typing import NamedTuple

from .board import Board

Position = tuple[int, float]
"""Counts the safe points of training, each evaluation as one; then the batches inside that evaluation."""

END: Position = (2**62, 0)
# Ranks that run into the same error get this long to do so, since their process group is then still good.
_ALIKE_SECONDS = 1.5
_ROLL_CALL_SECONDS = 3.0
_BEAT_SECONDS = 1.0


class Failure(NamedTuple):
    rank: int
    reason: str
    is_stop: bool = False
    may_be_symptom: bool = False
    is_on_all_ranks: bool = False


class Agreement:
    """The main thread sets ``passed`` and the ``own_*`` fields, and reads the results; another calls ``step``."""

    def __init__(self, board: Board, silence_timeout: float) -> None:
        self.board = board
        self.voting = threading.Lock()
        self.passed: Position = (0, 0)
        self.own_failure: Failure | None = None
        self.is_waiting = False
        self.target: Position | None = None
        self.signum: int | None = None
        self.verdict: Failure | None = None
        self.absent: set[int] = set()
        self._silence_timeout = max(silence_timeout, _ROLL_CALL_SECONDS)
        self._failed_at = math.inf
        self._beat_at = -math.inf
        self._neighbour = (-1, math.inf)

    def tell(self, signum: int | None, presses: int) -> None:
        if signum is not None:
            self.board.post("stop", signum)
        if presses:
            self.board.post(f"press {presses}", presses)

    def heard(self) -> tuple[int | None, int]:
        notices = self.board.notices
        return notices.get("stop"), max((notices[kind] for kind in notices if kind.startswith("press")), default=0)

    def report_death(self, rank: int, reason: str) -> None:
        self.board.post(f"dead {rank}", Failure(rank, reason)._asdict())

    def step(self, is_holding: bool) -> None:
        """``is_holding`` promises that the main thread will pass no further safe point by itself."""
        if is_holding or self.passed == END:
            self._vote_on_position()
        if self.own_failure is not None:
            self.board.post("failure", self.own_failure._asdict())
        self.board.refresh()
        notices = self.board.notices
        if self.target is None and "decision" in notices:
            self.signum = notices["decision"]["signum"]
            self.target = tuple(notices["decision"]["target"])
        deaths = [notices[kind] for kind in notices if kind.startswith("dead")]
        self.absent |= {death["rank"] for death in deaths}
        if "verdict" in notices:
            self.absent |= set(notices["verdict"]["absent"])
            self.verdict = Failure(**notices["verdict"]["failure"])
        elif deaths:
            first = notices.get("failure")
            blamed = first if first and not first["may_be_symptom"] else deaths[0]
            self.board.post("verdict", {"failure": blamed, "absent": []})
        elif "failure" in notices:
            self._judge(Failure(**notices["failure"]))
        self._check_neighbour()

    def _vote_on_position(self) -> None:
        with self.voting:
            votes = self.board.vote("position", self.passed)
        if votes is not None:
            self.board.refresh()
            self.board.post("decision", {"target": max(votes.values()), "signum": self.board.notices.get("stop")})

    def _judge(self, first: Failure) -> None:
        board = self.board
        self._failed_at = min(self._failed_at, time.monotonic())
        board.vote("roll call", None)
        if self.own_failure is not None and not first.is_stop:
            kind = self.own_failure.reason.partition(":")[0]
            votes = board.vote("failed", [kind, self.passed])
            if votes is not None:
                is_alike = all(vote == votes[board.rank] for vote in votes.values())
                board.post("verdict", {"failure": first._asdict() | {"is_on_all_ranks": is_alike}, "absent": []})
        waited = time.monotonic() - self._failed_at
        if not first.is_stop and waited < _ALIKE_SECONDS:
            return
        if (waited >= _ROLL_CALL_SECONDS or board.count("roll call") == board.world_size) and board.claim("verdict"):
            absent = sorted(set(range(board.world_size)) - set(board.votes("roll call")))
            blamed = Failure(absent[0], "its process is gone") if absent and first.may_be_symptom else first
            board.publish("verdict", {"failure": blamed._asdict(), "absent": absent})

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
