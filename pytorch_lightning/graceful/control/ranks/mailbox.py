"""Passes large values between ranks through the store, so that the training group carries none of them."""

from .channel import Channel

# The store refuses a value of more than 8 MB.
CHUNK_BYTES = 4 * 1024 * 1024


class Mailbox:
    """Holds one payload for each rank, under ``topic``."""

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel = channel
        self._topic = topic
        self._own_keys: list[str] = []

    def put(self, payload: bytes) -> None:
        """The number of chunks is written last, so a payload is there whole or not at all."""
        key, starts = f"{self._topic}/{self._channel.rank}", range(0, len(payload), CHUNK_BYTES)
        self._own_keys = [key, *(f"{key}/{number}" for number in range(len(starts)))]
        for number, start in enumerate(starts):
            self._channel.put(f"{key}/{number}", payload[start : start + CHUNK_BYTES])
        self._channel.put(key, str(len(starts)).encode())

    def get(self, rank: int) -> bytes:
        key = f"{self._topic}/{rank}"
        return b"".join(self._channel.get(f"{key}/{number}") for number in range(int(self._channel.get(key))))

    def remove_own(self) -> None:
        for key in self._own_keys:
            self._channel.delete(key)
