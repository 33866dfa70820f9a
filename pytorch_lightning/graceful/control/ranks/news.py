"""What passes between a launcher and the ranks that it has spawned or forked."""

import ctypes
import multiprocessing
from collections.abc import Iterable

from ...base.log import swallowing


def _shared(length: int) -> "ctypes.Array[ctypes.c_int] | list[int]":
    """Without shared memory no news gets across, and the ranks hear only the signals that are sent to them."""
    with swallowing("share memory with the ranks", OSError):
        return multiprocessing.RawArray(ctypes.c_int, length)
    return [0] * length


class News:
    """Signals go to the ranks, and word of frozen ranks to the launcher. ``has_joined`` is each rank's own."""

    def __init__(self, ranks: int) -> None:
        self._request, self.frozen, self.has_ended_well = _shared(2), _shared(ranks), _shared(ranks)
        self.has_joined = False

    def tell(self, signum: int, presses: int) -> None:
        self._request[1], self._request[0] = presses, signum

    def heard(self) -> tuple[int, int]:
        return self._request[0], self._request[1]

    def note_joined(self) -> None:
        self.has_joined = True

    def note_frozen(self, is_frozen: Iterable[bool]) -> None:
        """Takes a value for each rank on this node."""
        for number, value in enumerate(is_frozen):
            self.frozen[number] = value
