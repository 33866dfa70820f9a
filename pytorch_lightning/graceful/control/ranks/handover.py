"""After an error, the ranks find the one that writes the checkpoint. They use the store alone, and no collective."""

import json
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from ...base.clock import monotonic
from .channel import Channel
from .mailbox import Mailbox

_POLL_SECONDS = 0.02
_OFFERS = "offers"


class Offer(NamedTuple):
    step: int | None = None
    """Up to which this rank has whole weights. None if it has none."""
    position: str = ""
    """The states of ranks with the same position fit together."""
    is_veto: bool = False
    """Its exception is control flow, so nobody saves."""


class Election(NamedTuple):
    writer: int | None
    missing: list[int]
    """The ranks whose state does not go with the writer's."""


class Handover:
    """``absent`` gives the ranks that are known to be gone, and ``is_abandoned`` ends any wait."""

    def __init__(
        self, channel: Channel, absent: Callable[[], Collection[int]], is_abandoned: Callable[[], bool]
    ) -> None:
        self._channel, self._absent, self._is_abandoned = channel, absent, is_abandoned
        self._mailbox = Mailbox(channel, "handover")

    def offer(self, offer: Offer, state: bytes | None = None) -> None:
        if state is not None:
            self._mailbox.put(state)
        self._channel.vote(_OFFERS, offer)

    def elect(self, patience: float) -> Election:
        """Waits for the others' offers. The first rank to have them all, or to give up, decides for everybody."""
        channel = self._channel

        def is_ready() -> bool:
            is_complete = channel.turnout(_OFFERS) >= channel.world_size - len(self._absent())
            return is_complete or channel.get_if_there("election") is not None

        self._wait(is_ready, patience)
        decided = channel.get_if_there("election")
        return Election(*json.loads(decided or channel.put_first("election", json.dumps(self._count()))))

    def _count(self) -> Election:
        offers = self._channel.votes(_OFFERS, Offer)
        able = {rank: offer.step for rank, offer in offers.items() if offer.step is not None}
        if not able or any(offer.is_veto for offer in offers.values()):
            return Election(None, sorted(set(range(self._channel.world_size)) - able.keys()))
        writer = max(sorted(able), key=able.__getitem__)
        fitting = {rank for rank in able if offers[rank] == offers[writer]}
        return Election(writer, sorted(set(range(self._channel.world_size)) - fitting))

    def states(self) -> list[bytes]:
        return [self._mailbox.get(rank) for rank in range(self._channel.world_size)]

    def report(self, path: str | None) -> None:
        """By the writer."""
        self._channel.put("written", json.dumps(path).encode())

    def await_report(self, writer: int, patience: float) -> str | None:
        """A launcher ends all ranks soon after the first has left, so the others stay until the file is whole."""
        self._wait(lambda: self._channel.get_if_there("written") is not None or writer in self._absent(), patience)
        path: str | None = json.loads(self._channel.get_if_there("written") or b"null")
        return path

    def close(self) -> None:
        self._mailbox.remove_own()

    def _wait(self, is_over: Callable[[], bool], patience: float) -> None:
        deadline = monotonic() + patience
        while not (is_over() or self._is_abandoned()) and monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
