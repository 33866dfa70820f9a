"""The notices and votes of one call's ranks, on torch.distributed's store.

Each notice is posted once, by whichever rank is first, and each vote is counted by the last rank to cast it. So a
rank's work does not depend on the number of ranks, and the store's grows in step with it. Every request can be
repeated, in case its answer is lost.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from enum import Enum
from typing import TypeVar

from .connection import Connection

T = TypeVar("T")
Fields = tuple[object, ...]
Subject = str | int
# A repeated request adds this to a tally in the place of 1, which tells all ranks to count the votes themselves.
_UNSURE = 1 << 32
_MISSING = "missing"


class Notice(Enum):
    """Those that can come more than once have a subject."""

    STOP = "stop"
    PRESS = "press"  # the number of presses of Ctrl+C
    BALLOT = "ballot"  # its topic
    DECISION = "decision"  # the ballot's topic
    FAILURE = "failure"
    DEATH = "death"  # the rank
    OVERDUE = "overdue"
    VERDICT = "verdict"
    RELEASE = "release"


class Channel:
    """A notice or a vote is a tuple of plain values. Whoever reads it says what to ``build`` from them."""

    def __init__(self, connection: Connection, name: str, rank: int, world_size: int) -> None:
        self._request = connection.request
        self._prefix = f"lightning_graceful/{name}/"
        self._was_last: dict[str, bool] = {}
        self._amounts: dict[str, Iterator[int]] = {}
        self._published: set[tuple[Notice, Subject]] = set()
        self._notices: dict[tuple[Notice, Subject], Fields] = {}
        self._news = 0
        self.rank = rank
        self.world_size = world_size

    # Values

    def count(self, counter: str, add: int = 0) -> int:
        """An addition may count twice, so only a change of the result has a meaning."""
        return int(self._request(lambda store: store.add(self._prefix + counter, add)))

    def put(self, key: str, value: bytes) -> None:
        self._request(lambda store: store.set(self._prefix + key, value))  # type: ignore[arg-type]

    def put_first(self, key: str, value: str) -> bytes:
        """Returns the value of whichever rank was first."""
        return self._request(lambda store: store.compare_set(self._prefix + key, "", value))

    def get(self, key: str) -> bytes:
        """Waits for a key that is missing."""
        return self._request(lambda store: store.get(self._prefix + key))

    def get_if_there(self, key: str) -> bytes | None:
        # Where a key is missing, this returns the expected value and sets nothing. Older stores have no `check`.
        value = self._request(lambda store: store.compare_set(self._prefix + key, _MISSING, _MISSING))
        return None if value == _MISSING.encode() else value

    def delete(self, key: str) -> None:
        self._request(lambda store: store.delete_key(self._prefix + key))

    # Notices

    def claim(self, kind: Notice, subject: Subject = "") -> bool:
        """Whether this rank is the one to publish the notice, and has yet to."""
        if (kind, subject) in self._notices or (kind, subject) in self._published:
            return False
        return int(self.put_first(f"claims/{kind.value}/{subject}", str(self.rank))) == self.rank

    def publish(self, kind: Notice, content: Fields = (), subject: Subject = "") -> None:
        self._append("notices", [kind.value, subject, content])
        self.count("news", 1)
        self._published.add((kind, subject))

    def post(self, kind: Notice, content: Fields = (), subject: Subject = "") -> None:
        if self.claim(kind, subject):
            self.publish(kind, content, subject)

    def refresh(self) -> None:
        if (news := self.count("news")) != self._news:
            notices = dict(self._notices)  # another thread may be reading them
            for kind, subject, content in map(json.loads, self.get("notices").splitlines()):
                notices.setdefault((Notice(kind), subject), tuple(content))
            self._notices, self._news = notices, news

    def has(self, kind: Notice, subject: Subject = "") -> bool:
        return (kind, subject) in self._notices

    def notice(self, kind: Notice, build: Callable[..., T], subject: Subject = "") -> T | None:
        return build(*self._notices[kind, subject]) if self.has(kind, subject) else None

    def notices(self, kind: Notice, build: Callable[..., T]) -> list[T]:
        return [build(*content) for (each, _), content in self._notices.items() if each is kind]

    # Votes

    def vote(self, topic: str, content: Fields = ()) -> bool:
        """Returns whether this was the last rank to vote. Of several votes on a topic, the first stands."""
        if topic not in self._was_last:
            self._append(f"votes/{topic}", [self.rank, content])
            self._was_last[topic] = self._tally(topic, self._add_vote(topic)) == self.world_size
        return self._was_last[topic]

    def _add_vote(self, topic: str) -> int:
        amounts = self._amounts.setdefault(topic, itertools.chain([1], itertools.repeat(_UNSURE)))
        return int(self._request(lambda store: store.add(self._prefix + topic, next(amounts))))

    def turnout(self, topic: str) -> int:
        return self._tally(topic, self.count(topic))

    def _tally(self, topic: str, counter: int) -> int:
        return counter if counter < _UNSURE else len(self.votes(topic, lambda *_: None))

    def votes(self, topic: str, build: Callable[..., T]) -> dict[int, T]:
        """Only once some rank has voted."""
        lines = reversed(self.get(f"votes/{topic}").splitlines())
        return {rank: build(*content) for rank, content in map(json.loads, lines)}

    def _append(self, key: str, entry: list[object]) -> None:
        line = json.dumps(entry) + "\n"
        self._request(lambda store: store.append(self._prefix + key, line))  # type: ignore[attr-defined]
