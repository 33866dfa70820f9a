"""The notices and votes of one call's ranks, on torch.distributed's store.

Each kind of notice is posted once, by whichever rank is first, and each vote is counted by the last rank to cast it.
So a rank's work does not depend on the number of ranks, and the store's grows in step with it.
"""

import json
from collections.abc import Callable
from typing import TypeVar

from ...base.torch_internals.collectives import Store

T = TypeVar("T")
Fields = tuple[object, ...]


class Channel:
    """A notice or a vote is a tuple of plain values. Whoever reads it says what to ``build`` from them."""

    def __init__(self, store: Store, name: str, rank: int, world_size: int) -> None:
        self._store = store
        self._prefix = f"lightning_graceful/{name}/"
        self._voted: set[str] = set()
        self.rank = rank
        self.world_size = world_size
        self.notices: dict[str, Fields] = {}

    def count(self, counter: str, add: int = 0) -> int:
        return int(self._store.add(self._prefix + counter, add))

    def claim(self, kind: str) -> bool:
        """Whether this rank is the one to publish the notice."""
        return kind not in self.notices and self.count(f"claims/{kind}", 1) == 1

    def publish(self, kind: str, content: Fields = ()) -> None:
        self._append("notices", kind, content)
        self.count("news", 1)

    def post(self, kind: str, content: Fields = ()) -> None:
        if self.claim(kind):
            self.publish(kind, content)

    def refresh(self) -> None:
        if self.count("news") > len(self.notices):
            self.notices = self._entries("notices")

    def notice(self, kind: str, build: Callable[..., T]) -> T | None:
        return build(*self.notices[kind]) if kind in self.notices else None

    def vote(self, topic: str, content: Fields = ()) -> bool:
        """Returns whether this was the last rank to vote. A second vote on a topic is ignored."""
        if topic in self._voted:
            return False
        self._voted.add(topic)
        self._append(f"votes/{topic}", str(self.rank), content)
        return self.count(topic, 1) == self.world_size

    def votes(self, topic: str, build: Callable[..., T]) -> dict[int, T]:
        return {int(rank): build(*content) for rank, content in self._entries(f"votes/{topic}").items()}

    def put(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        return self._store.get(self._prefix + key)

    def delete(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)

    def _append(self, key: str, name: str, content: Fields) -> None:
        self._store.append(self._prefix + key, json.dumps([name, *content]) + "\n")  # type: ignore[attr-defined]

    def _entries(self, key: str) -> dict[str, Fields]:
        lines = map(json.loads, self._store.get(self._prefix + key).splitlines())
        return {name: tuple(content) for name, *content in lines}
