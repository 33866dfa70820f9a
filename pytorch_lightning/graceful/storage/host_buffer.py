"""Memory that holds a checkpoint's tensors while they are written, and is used again for the next checkpoint."""

import ctypes
import mmap
from collections.abc import Callable

import torch

from ..base.memory import available_memory

_BLOCK_BYTES = 2**26
_ALIGNMENT = 64
_SLACK_BYTES = 2**20
_LEFT_TO_THE_RUN_BYTES = 2**28


class ShortOfMemory(Exception):
    """The buffer would leave the run too little."""


class _Block:
    def __init__(self, size: int, *, is_pinned: bool) -> None:
        if is_pinned:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            # Shared, since after each fork of a worker, private pages would have to be copied before a write.
            memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        self.size, self.is_pinned = size, is_pinned
        self._storage, self._used = memory.untyped_storage(), 0

    def take(self, size: int) -> torch.UntypedStorage | None:
        start = self._used + -self._used % _ALIGNMENT
        if start + size > self.size:
            return None
        self._used = start + size
        part: torch.UntypedStorage = self._storage[start : self._used]
        return part

    def touch(self) -> None:
        """Has the system map the pages. It lets other threads run meanwhile."""
        ctypes.memset(self._storage.data_ptr(), 0, self.size)
        self._used = self.size

    def clear(self) -> None:
        self._used = 0

    @property
    def is_empty(self) -> bool:
        return not self._used


class HostBuffer:
    """Grows as it is filled, to at most half of the memory that would be available without it."""

    def __init__(self, available: Callable[[], int] = available_memory) -> None:
        self._available = available
        self._blocks: list[_Block] = []
        self._refused_size = 0

    def reserve(self, size: int) -> None:
        """Gets unpinned memory ready for tensors of about ``size`` bytes in all."""
        size += _SLACK_BYTES
        self._check_room(size)
        block = _Block(size, is_pinned=False)
        block.touch()
        self._blocks.append(block)

    def clear(self) -> None:
        """Makes room for the next checkpoint. Raises ``ShortOfMemory`` if the run needs the memory by now."""
        self._blocks = [block for block in self._blocks if not block.is_empty]
        for block in self._blocks:
            block.clear()
        self._check_room(max(0, self._refused_size - self._size()))

    def copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        size, is_pinned = storage.nbytes(), storage.device.type == "cuda"
        if not size:
            return torch.UntypedStorage(0, device="cpu")
        for block in self._blocks:
            if block.is_pinned == is_pinned and (part := block.take(size)) is not None:
                part.copy_(storage)
                return part
        # torch rounds pinned memory up to a power of two, so the rest might as well be used.
        block_size = max(_BLOCK_BYTES, 1 << (size - 1).bit_length() if is_pinned else size)
        self._check_room(block_size)
        self._blocks.append(_Block(block_size, is_pinned=is_pinned))
        return self.copy(storage)

    def _size(self) -> int:
        return sum(block.size for block in self._blocks)

    def _check_room(self, growth: int) -> None:
        size = self._size() + growth
        if (available := self._available()) - growth < size + _LEFT_TO_THE_RUN_BYTES:
            self._refused_size = size
            self._blocks = []
            raise ShortOfMemory(f"{available} bytes are available, and the buffer needs at least {size}")
