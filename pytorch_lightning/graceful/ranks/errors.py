"""The error of a rank that was working when another one failed."""


class RankFailedError(RuntimeError):
    """The run ended because rank ``rank`` failed. ``reason`` says how."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(rank, reason)
        self.rank = rank
        self.reason = reason

    def __str__(self) -> str:
        return f"rank {self.rank} failed: {self.reason}"
