"""The state of one call to ``fit``, ``validate``, ``test`` or ``predict``, and its safe points."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL

from ..configuration import Settings
from ..trainer.hooks import Hooks
from ..trainer.host import Host
from ..trainer.namespace import Namespace
from ..trainer.recovery import Recovery
from ..workers.protection import is_loader_worker
from ..workers.workers import Workers
from .console import announce, is_notebook_kernel, last_words, surviving_closed_output
from .process import die_by
from .report import NamedStep, Report
from .request import Phase, StopRequest
from .signals import STOP_SIGNALS, Listener


class Keeper(Protocol):
    """Saves a stopped run."""

    @property
    def checkpoint(self) -> str | None: ...

    @property
    def will_save(self) -> bool: ...

    @property
    def can_stop_within_accumulation(self) -> bool: ...

    def saving_steps(self, error: BaseException) -> Iterable[NamedStep]: ...


class Run:
    """A run of a single process. One with several ranks overrides the safe points, and the last methods here."""

    def __init__(
        self, trainer: Any, lightning: Namespace, settings: Settings, signals: Collection[int] = STOP_SIGNALS
    ) -> None:
        self.trainer = trainer
        self.lightning = lightning
        self.settings = settings
        self.host = Host(trainer, lightning)
        # A call from inside a hook is part of the outer run's step: the outer run keeps the signals and stops later.
        self.outer = current_run()
        self.request = StopRequest(lightning.get(".utilities.exceptions:SIGTERMException"))
        self.listener: Listener = self.outer.listener if self.outer else Listener(self.request, signals, self.give_up)
        self.workers = Workers(self.request, self.listener, settings.worker_timeout, self._while_waiting)
        self.hooks = Hooks(trainer, lightning)
        self.recovery = Recovery(trainer, lightning)
        self.keeper: Keeper | None = None
        self.publish: Callable[[Report], None] | None = None
        self.has_stopped_safely = False
        self.is_restored = False
        self.is_tuning = False
        self.progress = 0
        # Ids of the loggers, the profiler and the Trainer once a normal end has closed them; an error may follow.
        self.closed: set[int] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.outer is None:
                undo.enter_context(
                    surviving_closed_output(lambda: self.request.signal is not None or self.request.ending)
                )
                undo.enter_context(self.listener.listening())
            undo.enter_context(self.workers.watching())
            undo.callback(_current.reset, _current.set(self))
            yield

    def call(self, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.request.phase = Phase.STARTING
        self.raise_if_urgent()
        return trainer_fn(*args, **kwargs)

    def set_status(self, status: str) -> None:
        self.trainer.state.status = self.lightning.get(".trainer.states:TrainerStatus")(status)

    def raise_if_urgent(self) -> None:
        if self.request.is_urgent:
            raise self.request.exception()

    def enter_loops(self) -> None:
        """From here on there is state to protect."""
        self.request.phase = Phase.WORKING

    # Safe points

    @property
    def is_between_hooks(self) -> bool:
        """Loops and loaders that a hook drives by itself have no safe points. The Tuner's do: it undoes their work."""
        return not self.host.is_in_hook or self.is_tuning

    def training_point(self) -> None:
        """Before an epoch, a training batch or an evaluation."""
        if self.request.signal is not None:
            self.stop_safely()

    def batch_point(self, epoch_loop: Any) -> None:
        if self.request.signal is not None and not self.is_accumulating(epoch_loop):
            self.stop_safely()

    def enter_evaluation(self, loop: Any) -> None:
        if self.is_between_hooks:
            self.training_point()
            self.recovery.enter_evaluation(loop)

    def leave_evaluation(self) -> None:
        if self.is_between_hooks:
            self.recovery.leave_evaluation()

    def evaluated_batch(self, loop: Any) -> None:
        if self.request.signal is not None and self.is_within_evaluation(loop):
            self.stop_safely()

    def is_within_evaluation(self, loop: Any) -> bool:
        """An evaluation that is complete is worth its end."""
        return self.is_between_hooks and not loop.batch_progress.is_last_batch

    def is_accumulating(self, epoch_loop: Any) -> bool:
        return bool(epoch_loop.batch_progress.current.ready % self.trainer.accumulate_grad_batches)

    def stop_if_alone(self) -> None:
        """A safe point that other ranks need not have, as while data is replayed."""
        if self.can_stop_alone and self.request.signal is not None:
            self.stop_safely()

    def note_progress(self) -> None:
        self.progress += 1

    def stop_safely(self) -> None:
        self.request.phase = Phase.SHIELDED
        self.has_stopped_safely = not self.is_tuning
        raise self.request.exception()

    # Waiting for workers, or for the main thread

    def start_process(self, start: Callable[[Any], None], process: Any) -> None:
        if not is_loader_worker(process):
            return start(process)
        if self._is_start_in_vain():
            self._while_waiting(self.request.waited, False)
        return self.workers.start(process, lambda: start(process))

    def _is_start_in_vain(self) -> bool:
        """Starting a row of workers takes long, only to stop them again."""
        if self.request.signal is None:
            return False
        # Within an epoch, or before the first step, it is part of fetching a batch and gets a slow worker's time.
        is_within_epoch = self.trainer.training and self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        is_fetching = is_within_epoch or not self.trainer.global_step
        return not is_fetching or self.request.waited > self.settings.worker_timeout

    def _while_waiting(self, seconds: float, is_hopeless: bool) -> None:
        if self.request.ending:
            return
        self.raise_if_abandoned()
        if self.request.signal is None:
            return
        self.raise_if_urgent()
        trainer, patience = self.trainer, self.settings.worker_timeout
        if self.is_between_hooks and self.can_stop_alone:
            # Workers that are merely slow get the time to finish the accumulation.
            if not (trainer.training and self.is_accumulating(trainer.fit_loop.epoch_loop)) or seconds >= patience:
                self.stop_safely()
        elif is_hopeless or (seconds >= MP_STATUS_CHECK_INTERVAL and self._step_fetches_its_batches()):
            raise self.request.exception()

    def _step_fetches_its_batches(self) -> bool:
        fetcher = getattr(self.trainer._active_loop, "_data_fetcher", None)
        return isinstance(fetcher, self.lightning.get(".loops.fetchers:_DataLoaderIterDataFetcher"))

    def give_up(self) -> None:
        """The main thread does not answer. This runs on another one."""
        self.workers.kill()
        if is_notebook_kernel():
            announce("The kernel is stuck in native code. Restart it if it does not come back.")
        else:
            last_words("Ctrl+C: the main thread does not answer. Ending the process.")
            die_by(signal.SIGINT)

    # Other ranks

    can_stop_alone = True

    def finish(self) -> None:
        """The work is done. A request that came after the last safe point is raised here."""
        self.listener.read()
        if self.request.signal is not None:
            self.stop_safely()

    def raise_if_abandoned(self) -> None:
        """Raise if the run cannot go on because of what happened elsewhere."""

    def explain(self, error: BaseException) -> BaseException:
        """The exception that the call ends with, if ``error`` is only a symptom."""
        return error

    def note_failed_step(self) -> None:
        """A shutdown step has failed or was abandoned."""


_current: ContextVar[Run | None] = ContextVar("lightning_graceful_run", default=None)
current_run = _current.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _current.set(None))


@contextmanager
def without_current_run() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)
