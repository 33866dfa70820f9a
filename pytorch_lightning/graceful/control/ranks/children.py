"""The rank processes that rank 0 starts under ``ddp``. They outlive a call, so this state belongs to the process."""

import atexit
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

from ...base.clock import monotonic
from ..guardian import show_stacks_and_kill


class Children:
    def __init__(self) -> None:
        self._by_rank: dict[int, subprocess.Popen[bytes]] = {}
        self.is_supervised = False
        self.is_dismissed = False

    def adopt(self, processes: list[subprocess.Popen[bytes]], first_rank: int) -> list["_AsObserved"]:
        self._by_rank = dict(enumerate(processes, first_rank))
        self.is_dismissed = False
        return [_AsObserved(process, self) for process in processes]

    def begin_supervising(self) -> None:
        self.is_supervised = True

    def end_supervising(self) -> None:
        self.is_supervised = False

    def dead(self) -> dict[int, int]:
        return {rank: code for rank, process in self._by_rank.items() if (code := process.poll()) is not None}

    def kill(self) -> None:
        for process in self._by_rank.values():
            process.kill()
        for process in self._by_rank.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def end_frozen(self, ranks: Collection[int]) -> None:
        for rank, process in self._by_rank.items():
            if rank in ranks and process.poll() is None:
                show_stacks_and_kill(process.pid)

    def dismiss(self, timeout: float) -> None:
        """After an abnormal end the children exit by themselves. Rank 0 leaves last, so that none is left behind."""
        if self._by_rank and not self.is_dismissed:
            self.is_dismissed = True
            atexit.register(self.outlast, timeout)

    def outlast(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        try:
            while len(self.dead()) < len(self._by_rank) and monotonic() < deadline:
                time.sleep(0.01)
        except KeyboardInterrupt:
            pass
        self.kill()


class _AsObserved:
    """Lightning's observer SIGKILLs every rank when a child exits badly, so it sees no exit that we handle."""

    def __init__(self, process: subprocess.Popen[bytes], children: Children) -> None:
        self._process = process
        self._children = children

    def __getattr__(self, name: str) -> object:
        return getattr(self._process, name)

    @property
    def returncode(self) -> int | None:
        if self._children.is_dismissed:
            return 0
        return None if self._children.is_supervised else self._process.returncode


CHILDREN = Children()
