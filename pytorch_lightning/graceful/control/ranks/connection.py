"""A connection to the process group's store that outlives a reset."""

import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ...base.log import debug, swallowing
from ...base.torch_internals.collectives import address_of, connect_to_store

if TYPE_CHECKING:
    from ...base.torch_internals.collectives import Store

T = TypeVar("T")

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.02
_CONNECT_SECONDS = 5.0


class StoreGoneError(Exception):
    """Nothing listens at the store's address any more."""


class Connection:
    """A second one, since the main thread locks the group's own while it waits for a key, maybe a failed rank's.

    The reference to ``group_store`` keeps the server up, even if a hook destroys the process group.
    """

    def __init__(self, group_store: "Store", timeout: float) -> None:
        self._group_store = group_store
        self._address = address_of(group_store)
        self._timeout = timeout
        self._store: Store | None = None
        with swallowing("connect to the store"):  # the first request tries again
            self._connect()

    def request(self, operation: Callable[["Store"], T]) -> T:
        """A request whose answer was lost may have arrived, so ``operation`` has to be safe to repeat."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._attempt(operation)
            except (RuntimeError, OSError) as error:  # torch's store errors all derive from the first
                debug("A request to the store has failed, and is repeated.", error)
                time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
        return self._attempt(operation)

    def _attempt(self, operation: Callable[["Store"], T]) -> T:
        try:
            return operation(self._store or self._reconnect())
        except (RuntimeError, OSError):
            self._store = None
            raise

    def _reconnect(self) -> "Store":
        if self._address is not None:
            # torch takes a refusal for a server that has yet to start, and keeps trying.
            try:
                socket.create_connection(self._address, _CONNECT_SECONDS).close()
            except ConnectionRefusedError as error:
                raise StoreGoneError("it refuses connections") from error
        return self._connect()

    def _connect(self) -> "Store":
        store = self._group_store
        if self._address is not None:
            store = connect_to_store(self._address, _CONNECT_SECONDS, self._timeout)
        self._store = store
        return store
