"""The steps that end a stopped or failed run. Each has its own guard, and none can skip a later one."""

import logging
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from ..base.clock import perf_counter
from ..base.errors import StalledError
from ..base.log import debug
from ..base.report import NamedStep, Reason, Report, ShutdownStep, Worker, describe
from .chaining import attach, chain_kept
from .host import Host
from .request import StopRequest
from .run import Run


class Shutdown:
    def __init__(self, run: Run, error: BaseException) -> None:
        self._run = run
        self._error = error
        self._steps: list[ShutdownStep] = []
        self._workers: list[Worker] = []
        self._failures: list[tuple[str, BaseException]] = []

    def perform(self) -> None:
        run, error, keeper = self._run, self._error, self._run.keeper
        self._guard_each("begin", self._first_steps)
        if keeper is not None:
            self._guard_each("prepare to save", lambda: keeper.saving_steps(error))
        self._guard_each("on_exception", lambda: run.hooks.exception_steps(error))
        self._guard_each("on_train_end", run.hooks.train_end_steps)
        self._guard("close progress bars", run.leftovers.close_progress_bars)
        self._guard_each("finalize loggers", run.hooks.closing_steps)
        self._guard("stop workers", lambda: self._workers.extend(run.workers.stop()))
        self._guard_each("tear down", run.host.teardown_steps)
        self._guard("restore trainer", run.leftovers.restore_trainer)
        run.host.clear_stage()
        self._guard("write report", lambda: run.host.write_report(self._report()))
        run.host.store_report(self._report())
        self._log_failures()
        for name, failure in reversed(self._failures):
            attach(error, name, failure)

    def _first_steps(self) -> Iterator[NamedStep]:
        run = self._run
        run.host.set_status("interrupted")
        if run.request.signal in run.listener.like_sigterm:
            run.host.set_received_sigterm(True)
        run.workers.silence()
        run.listener.flush_notices()
        yield "restore model", run.leftovers.restore_model

    def _guard_each(self, name: str, plan: Callable[[], Iterable[NamedStep]]) -> None:
        """Working out the next step can fail or hang as a step can, and is then reported under ``name``."""

        def each() -> Iterator[NamedStep]:
            yield from plan()

        steps, ready = each(), list[NamedStep | None]()
        while self._attempt(name, lambda: ready.append(next(steps, None))) and (step := ready.pop()):
            self._guard(*step)

    def _guard(self, name: str, step: Callable[[], object]) -> None:
        began = perf_counter()
        if self._attempt(name, step):
            self._steps.append(ShutdownStep(name, "done", perf_counter() - began))

    def _attempt(self, name: str, action: Callable[[], object]) -> bool:
        request, began = self._run.request, perf_counter()
        self._run.note_progress()
        with chain_kept(self._error):
            try:
                try:
                    request.answer()  # a press between two steps was meant for the one that is over
                    request.begin_working()
                    action()
                finally:
                    request.shield()
            except BaseException as failure:
                debug(f"The shutdown step '{name}' has failed.", failure)
                abandoned = failure is request.raised and failure is not self._error
                seconds = perf_counter() - began
                self._steps.append(
                    ShutdownStep(name, "abandoned" if abandoned else "failed", seconds, describe(failure))
                )
                self._failures.append((name, failure))
                self._run.peers.release()
                return False
        return True

    def _log_failures(self) -> None:
        """Not as they happen: log handlers would write into the middle of a progress bar."""
        log = logging.getLogger(self._run.host.log_name)
        for step in filter(lambda step: step.error, self._steps):
            try:
                log.error("Shutdown step '%s' %s: %s", step.name, step.outcome, step.error)
            except BaseException as error:  # nothing may replace the exception that the run ends with
                debug("Could not log a failed step of the shutdown.", error)

    def _report(self) -> Report:
        run = self._run
        filled = partial(replace, steps=tuple(self._steps), workers=tuple(self._workers))
        return filled(make_report(run.host, run.request, self._error), checkpoint=run.keeper and run.keeper.checkpoint)


def make_report(host: Host, request: StopRequest, error: BaseException | None = None) -> Report:
    kinds: dict[type, Reason] = {
        KeyboardInterrupt: "interrupted",
        host.sigterm_exception: "terminated",
        StalledError: "stalled",
        BaseException: "failed",
    }
    return Report(
        call=host.call_name,
        reason=next((reason for kind, reason in kinds.items() if isinstance(error, kind)), "finished"),
        signal=None if request.signal is None else signal.Signals(request.signal).name,
        exception=None if error is None else describe(error),
        epoch=host.epoch,
        step=host.step,
        checkpoint=None,
        steps=(),
        workers=(),
        forced=request.forced,
    )
