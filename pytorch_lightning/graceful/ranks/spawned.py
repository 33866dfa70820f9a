"""``ddp_spawn`` and ``ddp_fork``: the ranks shut down, and the launcher ends as they did.

The launcher's own model is at step 0, so it runs no hook. A rank returns normally even after a stop or a failure,
which makes Lightning carry the trained weights back, and leaves a note of how it really ended.
"""

import multiprocessing
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from ..configuration import Settings
from ..stopping.call import _call_and_handle_interrupt, interrupt_policy
from ..stopping.report import Report, describe, last_report, store_report
from ..stopping.run import Run
from ..stopping.shutdown import make_report
from ..trainer.namespace import Namespace
from ..workers.protection import start_resource_tracker, start_with_signals_blocked
from .children import describe_exit
from .errors import RankFailedError
from .run import RankRun

MakeRankRun = Callable[[Any, Namespace, Settings, Any], RankRun]


class _RankTraceback(Exception):
    """Shows where in a rank an exception was raised, since a traceback cannot cross processes."""


@dataclass
class _Ending:
    rank: int
    report: Report | None
    pickled_error: bytes | None = None
    traceback: str = ""

    def error(self) -> BaseException:
        assert self.report is not None
        error: BaseException = RankFailedError(self.rank, str(self.report.exception))
        with suppress(Exception):
            error = pickle.loads(self.pickled_error or b"")
        if self.report.reason == "failed" or any(step.error for step in self.report.steps):
            error.__cause__ = _RankTraceback(f"in rank {self.rank}:\n\n{self.traceback}")
        return error


@dataclass
class _RankMain:
    make_run: MakeRankRun
    trainer: Any
    trainer_fn: Callable[..., Any]
    lightning: Namespace
    settings: Settings
    news: Any
    directory: Path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self.make_run(self.trainer, self.lightning, self.settings, self.news)
        ending = _Ending(self.trainer.strategy.local_rank, None)
        try:
            return _call_and_handle_interrupt(run, self.trainer_fn, *args, **kwargs)
        except BaseException as error:
            ending.rank, ending.traceback = self.trainer.global_rank, "".join(traceback.format_exception(error))
            with suppress(Exception):
                # Some exceptions pickle without complaint, and come back as something else.
                if describe(pickle.loads(pickled := pickle.dumps(error))) == describe(error):
                    ending.pickled_error = pickled
            if not run.is_connected:  # only this process's death can tell the others
                raise
            return None
        finally:
            for signum in run.listener.signals:  # all that is left to do is to hand the results over
                signal.signal(signum, signal.SIG_IGN)
            ending.report = last_report(self.trainer)
            staged = self.directory / f"{self.trainer.strategy.local_rank}.partial"
            staged.write_bytes(pickle.dumps(ending))
            staged.rename(staged.with_suffix(".ending"))


class LauncherRun(Run):
    def __init__(self, trainer: Any, lightning: Namespace, settings: Settings, signals: Collection[int]) -> None:
        super().__init__(trainer, lightning, settings, signals)
        self._news = multiprocessing.RawArray("i", 2)
        self.request.on_news = self._pass_on

    def _pass_on(self) -> None:
        self._news[1], self._news[0] = self.request.presses, self.request.signal
        self.request.notices.clear()  # rank 0 prints them
        self.request.answer()

    def start_process(self, start: Callable[[Any], None], process: Any) -> None:
        start_with_signals_blocked(process, lambda: start(process), self.listener.signals)

    def launch(self, make_run: MakeRankRun, trainer_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, launcher = self.trainer, self.trainer.strategy.launcher
        had_fit, result, crash = launcher._already_fit, None, None
        with interrupt_policy(self), tempfile.TemporaryDirectory() as directory:
            settings = self.settings._replace(on_interrupt="raise")
            main = _RankMain(make_run, trainer, trainer_fn, self.lightning, settings, self._news, Path(directory))
            with self.active():
                start_resource_tracker(launcher._start_method, self.listener.signals)
                try:
                    result = launcher.launch(main, *args, trainer=trainer, **kwargs)
                except (ProcessExitedException, ProcessRaisedException) as error:
                    crash = error
            endings = [pickle.loads(path.read_bytes()) for path in sorted(Path(directory).glob("*.ending"))]
            report = endings[0].report if endings and endings[0].report else make_report(self)
            store_report(trainer, report)
            if (outcome := self._outcome(endings, crash)) is None:
                return result
            launcher._already_fit = had_fit
            self._mark_interrupted(report, outcome)
            raise outcome
        return None

    def _outcome(self, endings: list[_Ending], crash: Any) -> BaseException | None:
        ended_badly = [ending for ending in endings if ending.traceback and ending.report is not None]
        failures = [ending.error() for ending in ended_badly if ending.report and ending.report.reason == "failed"]
        if own := [error for error in failures if not isinstance(error, RankFailedError)]:
            return own[0]
        if isinstance(crash, ProcessExitedException):
            if -crash.exit_code in self.listener.signals:
                self.request.hear(-crash.exit_code)
                return self.request.exception()
            first_rank = self.trainer.strategy.node_rank * self.trainer.strategy.num_processes
            return RankFailedError(first_rank + crash.error_index, describe_exit(crash.exit_code))
        if failures or ended_badly:
            return failures[0] if failures else ended_badly[0].error()
        return crash or (None if self.request.signal is None else self.request.exception())

    def _mark_interrupted(self, report: Report, error: BaseException) -> None:
        trainer = self.trainer
        self.set_status("interrupted")
        trainer.state.stage = None
        own = make_report(self, error)
        report = replace(report, reason=own.reason, exception=own.exception, signal=report.signal or own.signal)
        store_report(trainer, report)
        trainer._signal_connector.received_sigterm = (report.reason, report.signal) == ("terminated", "SIGTERM")
