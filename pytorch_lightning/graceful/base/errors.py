"""The errors that a call can end with although the user's code in this process has raised none."""


class RankFailedError(RuntimeError):
    """The run ended because rank ``rank`` failed. ``reason`` says how."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(rank, reason)
        self.rank = rank
        self.reason = reason

    def __str__(self) -> str:
        return f"rank {self.rank} failed: {self.reason}"


class StalledError(RuntimeError):
    """No batch, hook or save has finished for ``stall_timeout``."""


class FailedElsewhereError(Exception):
    """A step that all ranks took together went well here and failed on rank ``rank``. The run can go on."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(rank, reason)
        self.rank = rank
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} (on rank {self.rank})"
