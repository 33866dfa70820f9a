"""The steps that end a stopped or failed run. Each has its own guard, and none can skip a later one."""

import logging
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .chaining import attach, chain_kept
from .report import NamedStep, Reason, Report, Step, Worker, describe, store_report
from .request import Phase
from .run import Run


class Shutdown:
    def __init__(self, run: Run, error: BaseException) -> None:
        self._run = run
        self._trainer = run.trainer
        self._error = error
        self._steps: list[Step] = []
        self._workers: list[Worker] = []
        self._failures: list[tuple[str, BaseException]] = []

    def perform(self) -> None:
        run = self._run
        self._mark_interrupted()
        self._guard("restore model", run.recovery.restore_model)
        if run.keeper is not None:
            self._guard_each(run.keeper.saving_steps(self._error))
        self._guard_each(run.hooks.exception_steps(self._error))
        self._leave_validation()
        self._guard_each(run.hooks.train_end_steps())
        self._guard("close progress bars", run.recovery.close_progress_bars)
        self._guard_each(self._logger_steps())
        self._guard("stop workers", lambda: self._workers.extend(run.workers.stop()))
        self._guard_each(self._teardown_steps())
        self._trainer.state.stage = None
        if run.publish is not None:
            self._guard("write report", partial(run.publish, self._report()))
        store_report(self._trainer, self._report())
        self._log_failures()
        for name, failure in reversed(self._failures):
            attach(self._error, name, failure)

    def _mark_interrupted(self) -> None:
        run = self._run
        run.set_status("interrupted")
        if run.request.signal == signal.SIGTERM:
            self._trainer._signal_connector.received_sigterm = True
        run.workers.silence()
        run.listener.flush_notices()

    def _leave_validation(self) -> None:
        if self._trainer.state.fn == "fit":
            self._trainer.training = True

    def _logger_steps(self) -> Iterator[NamedStep]:
        closed, profiler = self._run.closed, self._trainer.profiler
        for logger in self._trainer.loggers:
            if id(logger) not in closed:
                yield f"{type(logger).__name__}.finalize", partial(logger.finalize, "failed")
        if id(profiler) not in closed:
            yield f"{type(profiler).__name__}.describe", profiler.describe

    def _teardown_steps(self) -> Iterator[NamedStep]:
        trainer = self._trainer
        if id(trainer) not in self._run.closed:
            yield f"{type(trainer.strategy).__name__}.teardown", trainer.strategy.teardown
            yield "tear down loops", self._run.recovery.tear_down_loops
            yield "move metrics to the CPU", trainer._logger_connector.teardown
            yield "restore signal handlers", trainer._signal_connector.teardown
        yield "restore trainer", self._run.recovery.restore_trainer

    def _guard_each(self, steps: Iterable[NamedStep]) -> None:
        for name, step in steps:
            self._guard(name, step)

    def _guard(self, name: str, step: Callable[[], object]) -> None:
        stop, began = self._run.request, time.perf_counter()
        with chain_kept(self._error):
            try:
                try:
                    stop.answer()  # a press between two steps was meant for the one that is over
                    stop.phase = Phase.WORKING
                    step()
                finally:
                    stop.phase = Phase.SHIELDED
            except BaseException as failure:
                abandoned = failure is stop.raised and failure is not self._error
                seconds = time.perf_counter() - began
                self._steps.append(Step(name, "abandoned" if abandoned else "failed", seconds, describe(failure)))
                self._failures.append((name, failure))
                self._run.note_failed_step()
            else:
                self._steps.append(Step(name, "done", time.perf_counter() - began))

    def _log_failures(self) -> None:
        """Not as they happen: log handlers would write into the middle of a progress bar."""
        log = logging.getLogger(f"{self._run.lightning.name}.graceful")
        for step in filter(lambda step: step.error, self._steps):
            with suppress(BaseException):
                log.error("Shutdown step '%s' %s: %s", step.name, step.outcome, step.error)

    def _report(self) -> Report:
        return replace(make_report(self._run, self._error), steps=tuple(self._steps), workers=tuple(self._workers))


def make_report(run: Run, error: BaseException | None = None) -> Report:
    reason: Reason = "finished" if error is None else "failed"
    if isinstance(error, KeyboardInterrupt):
        reason = "interrupted"
    elif isinstance(error, run.lightning.get(".utilities.exceptions:SIGTERMException")):
        reason = "terminated"
    return Report(
        call=run.trainer.state.fn.value,
        reason=reason,
        signal=None if run.request.signal is None else signal.Signals(run.request.signal).name,
        exception=None if error is None else describe(error),
        epoch=run.trainer.current_epoch,
        step=run.trainer.global_step,
        checkpoint=None if run.keeper is None else run.keeper.checkpoint,
        steps=(),
        workers=(),
    )
