"""How far this life of a ``fit`` has come, as far as saving is concerned."""

import math

from ..run import Run


class FitProgress:
    def __init__(self, run: Run) -> None:
        self._trainer, self._host, self._loops = run.trainer, run.host, run.host.loops
        self._is_placed = False
        self._batches_at_start = 0
        self._is_limit_lowered = False
        self.step_at_start = 0
        self.limits: list[float] = []
        """The run's ``max_steps`` and ``max_epochs``, with -1 for none."""
        self.has_ended = False
        self.is_late = False
        """A limit has ended this life before the run's end, and its stop checkpoint is saved."""

    def set_limits(self, earlier: list[float]) -> None:
        """A life with a lower limit than the run had is a try, which does not finish the run."""
        now = [-1.0 if limit is None else float(limit) for limit in (self._trainer.max_steps, self._trainer.max_epochs)]
        pairs = [(_or_infinite(ours), _or_infinite(theirs)) for ours, theirs in zip(now, earlier, strict=False)]
        self._is_limit_lowered = any(ours < theirs for ours, theirs in pairs) and all(a <= b for a, b in pairs)
        self.limits = earlier if self._is_limit_lowered else now

    def begin(self, *, is_resuming: bool) -> None:
        # Until a batch is done, Lightning may still be finding its way from a checkpoint that it resumes by itself.
        self._batches_at_start = -1 if is_resuming else self._loops.batches_done
        self.step_at_start = self._trainer.global_step

    def place(self) -> None:
        """The loops have got far enough that a snapshot says where they are."""
        self._is_placed = True

    def pass_limit(self) -> None:
        self.is_late = True

    def end(self) -> None:
        self.has_ended = True

    @property
    def has_progress(self) -> bool:
        return self._is_placed and not self.has_ended and self._loops.batches_done > self._batches_at_start

    @property
    def is_at_lowered_limit(self) -> bool:
        return self._is_limit_lowered and (self._loops.has_done_all or self._loops.is_out_of_epochs)

    @property
    def is_out_of_time(self) -> bool:
        """The same on all ranks."""
        return self._host.is_time_up and self._loops.is_stopping and not self._loops.has_done_all

    @property
    def is_ended_early(self) -> bool:
        """By a limit of this life, which is not the run's end."""
        return self.is_at_lowered_limit or self.is_out_of_time

    @property
    def is_at_limit(self) -> bool:
        return bool((self._loops.has_done_all or self._loops.is_stopping) and not self.is_ended_early)


def _or_infinite(limit: float) -> float:
    return math.inf if limit < 0 else limit
