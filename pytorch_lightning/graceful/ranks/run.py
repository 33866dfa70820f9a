"""A run on one of several ranks."""

import math
import signal
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from ..configuration import Settings
from ..stopping.console import announce
from ..stopping.process import unblock
from ..stopping.report import describe
from ..stopping.request import Phase
from ..stopping.run import Run
from ..trainer.namespace import Namespace
from .agreement import END, Agreement, Failure, Position
from .children import CHILDREN
from .coordinator import Coordinator
from .errors import RankFailedError


class RankRun(Run):
    """``launcher_news`` is set in a rank that was spawned or forked: it is how its launcher passes signals on."""

    can_stop_alone = False

    def __init__(
        self,
        trainer: Any,
        lightning: Namespace,
        settings: Settings,
        signals: Collection[int],
        launcher_news: Any = None,
    ) -> None:
        super().__init__(trainer, lightning, settings, signals)
        self._is_spawned = launcher_news is not None
        self._coordinator = Coordinator(self, launcher_news)
        self._agreement: Agreement | None = None
        self._position: Position = (0, 0)
        self.request.on_news = self._coordinator.wake
        if dist.is_torchelastic_launched():
            self.request.repeat_signal = signal.SIGTERM

    @property
    def is_connected(self) -> bool:
        return self._agreement is not None

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active():
            self._coordinator.start()
            try:
                yield
            finally:
                self._coordinator.leave()

    def call(self, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Stays shielded until `connect`: a rank that left before could not tell the others.
        launcher = self.trainer.strategy.launcher
        if self._is_spawned:
            unblock(self.listener.signals)
        elif launcher is not None:
            return launcher.launch(trainer_fn, *args, trainer=self.trainer, **kwargs)
        return trainer_fn(*args, **kwargs)

    def observe_children(self, original: Callable[[list[Any]], None], processes: list[Any]) -> None:
        strategy = self.trainer.strategy
        CHILDREN.adopt(processes, strategy.node_rank * (len(processes) + 1) + 1, original)

    def connect(self, original: Callable[[Any], None], data_connector: Any) -> None:
        """Wraps ``prepare_data``, the first of the user's code to run once the process group exists."""
        self._coordinator.connect()
        self._agreement = self._coordinator.agreement
        self.request.phase = Phase.STARTING
        self.raise_if_urgent()
        original(data_connector)

    # A rank counts every safe point, since a request may have reached only the others so far.

    def training_point(self) -> None:
        self._reach((self._position[0] + 1, 0))

    def batch_point(self, epoch_loop: Any) -> None:
        if not self.is_accumulating(epoch_loop):
            self.training_point()

    def evaluated_batch(self, loop: Any) -> None:
        if self.is_within_evaluation(loop):
            self._reach((self._position[0], self._position[1] + 1))

    def end_evaluation(self, original: Callable[[Any], Any], loop: Any) -> Any:
        """With uneven data, this is the one safe point that every rank reaches before the epoch's collectives."""
        if self.is_between_hooks:
            self._reach((self._position[0], math.inf))
        return original(loop)

    def _reach(self, position: Position) -> None:
        self._position = position
        if self._is_stop_due():
            self.stop_safely()

    def _is_stop_due(self) -> bool:
        agreement = self._agreement
        assert agreement is not None
        # In this order, the coordinator never votes for a point that this thread then passes unseen.
        before, agreement.passed = agreement.passed, self._position
        if self.request.signal is None and self._coordinator.verdict is None:
            return False
        with agreement.voting:
            if not agreement.board.has_voted("position"):
                agreement.passed = before
        target = self._await_decision(agreement)
        agreement.passed = self._position
        return self._position > target

    def finish(self) -> None:
        agreement = self._agreement
        assert agreement is not None
        self.listener.read()
        agreement.passed = END
        self._await_decision(agreement)
        if agreement.signum is not None:
            self.stop_safely()

    def _await_decision(self, agreement: Agreement) -> Position:
        self._coordinator.wait_until(lambda: agreement.target is not None or self._coordinator.verdict is not None)
        self.raise_if_abandoned()
        assert agreement.target is not None
        if agreement.signum is not None:  # ranks may have had different signals; the first one counts for all
            self.listener.hear(agreement.signum)
            self.request.signal = agreement.signum
        return agreement.target

    def raise_if_abandoned(self) -> None:
        if self._coordinator.verdict is not None:
            raise self._error_for(self._coordinator.verdict)

    def _error_for(self, verdict: Failure) -> BaseException:
        if verdict.is_stop and self.request.signal is not None:
            return self.request.exception()
        return RankFailedError(verdict.rank, verdict.reason)

    def explain(self, error: BaseException) -> BaseException:
        agreement, coordinator = self._agreement, self._coordinator
        if agreement is None or self.has_stopped_safely:
            return error
        if isinstance(error, KeyboardInterrupt):
            self.listener.hear(signal.SIGINT)
        is_stop = error is self.request.raised or isinstance(error, KeyboardInterrupt)
        # gloo reports a lost peer as a bare RuntimeError.
        may_be_symptom = type(error) is RuntimeError or isinstance(error, dist.DistError)
        agreement.own_failure = Failure(agreement.board.rank, describe(error), is_stop, may_be_symptom)
        coordinator.wait_until(lambda: coordinator.verdict is not None)
        verdict = coordinator.verdict
        assert verdict is not None
        if is_stop or verdict.is_on_all_ranks or isinstance(error, RankFailedError):
            return error
        if may_be_symptom and verdict.rank != agreement.board.rank and verdict.reason != describe(error):
            return self._error_for(verdict)
        # Now, because a launcher may kill this process before the exception has reached the top.
        announce(
            f"Rank {agreement.board.rank} failed:\n{''.join(traceback.format_exception(error))}", on_every_rank=True
        )
        return error

    def note_failed_step(self) -> None:
        self._coordinator.has_failed_step = True
        self._coordinator.release()
        self._coordinator.wake()

    def give_up(self) -> None:
        CHILDREN.kill()
        super().give_up()
