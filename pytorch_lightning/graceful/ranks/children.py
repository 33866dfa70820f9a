"""The rank processes that rank 0 starts under ``ddp``. They outlive a call, so this state belongs to the process."""

import atexit
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Children:
    def __init__(self) -> None:
        self._by_rank: dict[int, subprocess.Popen[bytes]] = {}
        self.is_supervised = False
        self.is_dismissed = False

    def adopt(self, processes: list[Any], first_rank: int, observe: Callable[[list[Any]], None]) -> None:
        self._by_rank = dict(enumerate(processes, first_rank))
        self.is_dismissed = False
        observe([_AsObserved(process, self) for process in processes])

    def dead(self) -> dict[int, int]:
        return {rank: code for rank, process in self._by_rank.items() if (code := process.poll()) is not None}

    def kill(self) -> None:
        for process in self._by_rank.values():
            process.kill()
        for process in self._by_rank.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def dismiss(self, timeout: float) -> None:
        """After an abnormal end the children exit by themselves. Rank 0 leaves last, so that none is left behind."""
        if self._by_rank and not self.is_dismissed:
            self.is_dismissed = True
            atexit.register(self._outlast, timeout)

    def _outlast(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while len(self.dead()) < len(self._by_rank) and time.monotonic() < deadline:
                time.sleep(0.01)
        except KeyboardInterrupt:
            pass
        self.kill()


class _AsObserved:
    """Lightning's observer SIGKILLs every rank when a child exits badly, so it sees no exit that we handle."""

    def __init__(self, process: Any, children: Children) -> None:
        self._process = process
        self._children = children

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    @property
    def returncode(self) -> Any:
        if self._children.is_dismissed:
            return 0
        return None if self._children.is_supervised else self._process.returncode


def describe_exit(code: int) -> str:
    if code < 0 and -code in set(signal.Signals):
        return f"its process was killed by {signal.Signals(-code).name}"
    return f"its process exited with status {code}"


CHILDREN = Children()
