"""A notice board for the ranks of one call, on torch.distributed's store.

Each kind of notice is posted once, by whichever rank is first, and each vote is counted by the last rank to cast it.
So a rank's work does not depend on the number of ranks, and the store's grows in step with it.
"""

import json
import os
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

# Each new connection makes torch look up a host name, which can take seconds, so calls share one.
_connections: "WeakKeyDictionary[Any, tuple[Any, Any]]" = WeakKeyDictionary()


def group_stores(timeout: float) -> tuple[Any, Any]:
    """The process group's own store, and a second connection to it.

    The main thread locks the first while it waits for a key, maybe one from a rank that has failed.
    """
    if dist.group.WORLD not in _connections:
        store: Any = dist.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        second = store
        if hasattr(store, "port"):
            second = type(store)(store.host, store.port, is_master=False, timeout=timedelta(seconds=timeout))
        _connections[dist.group.WORLD] = store, second
    return _connections[dist.group.WORLD]


class Board:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self.rank = rank
        self.world_size = world_size
        # The store outlives a call, and under torchrun even a restart of all ranks.
        attempt = f"lightning_graceful/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{attempt}/{store.add(f'{attempt}/calls/{rank}', 1)}/"
        self._voted: set[str] = set()
        self.notices: dict[str, Any] = {}

    def count(self, counter: str, add: int = 0) -> int:
        return int(self._store.add(self._prefix + counter, add))

    def claim(self, kind: str) -> bool:
        """Whether this rank is the one to publish the notice."""
        return kind not in self.notices and self.count(f"claims/{kind}", 1) == 1

    def publish(self, kind: str, content: Any) -> None:
        self._append("notices", [kind, content])
        self.count("news", 1)

    def post(self, kind: str, content: Any) -> None:
        if self.claim(kind):
            self.publish(kind, content)

    def refresh(self) -> None:
        if self.count("news") > len(self.notices):
            self.notices = dict(self._lines("notices"))

    def vote(self, topic: str, value: Any) -> dict[int, Any] | None:
        """Returns all votes to the last rank to vote. A second vote on a topic is ignored."""
        if topic in self._voted:
            return None
        self._voted.add(topic)
        self._append(f"votes/{topic}", [self.rank, value])
        return self.votes(topic) if self.count(topic, 1) == self.world_size else None

    def has_voted(self, topic: str) -> bool:
        return topic in self._voted

    def votes(self, topic: str) -> dict[int, Any]:
        return dict(self._lines(f"votes/{topic}"))

    def _append(self, key: str, entry: Any) -> None:
        self._store.append(self._prefix + key, json.dumps(entry) + "\n")

    def _lines(self, key: str) -> list[Any]:
        return [json.loads(line) for line in self._store.get(self._prefix + key).splitlines()]
