"""``ddp_spawn`` and ``ddp_fork``: the ranks shut down, and the launcher ends as they did.

The launcher's own model is at step 0, so it runs no hook. A rank returns normally even after a stop or a failure,
which makes Lightning carry the trained weights back, and leaves a note of how it really ended.
"""

import pickle
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from ..base.console import surviving_closed_output
from ..base.errors import RankFailedError
from ..base.log import debug, note_swallowed, swallowing
from ..base.process import describe_exit
from ..base.report import Report, describe, last_report, store_report
from ..base.settings import Settings
from ..control.call import interrupt_policy
from ..control.guardian import show_stacks_and_kill
from ..control.ranks.news import News
from ..control.request import StopRequest, exit_with
from ..control.run import as_current, current_run
from ..control.shutdown import make_report
from ..control.signals import Listener
from ..control.workers.protection import start_resource_tracker, start_with_signals_blocked
from .internals.host import Host

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class _RankTraceback(Exception):
    """Shows where in a rank an exception was raised, since a traceback cannot cross processes."""


@dataclass
class _Ending:
    rank: int
    report: Report | None
    pickled_error: bytes | None = None
    traceback: str = ""
    is_chained: bool = False
    status: object = None

    def error(self, sigterm_exception: type[SystemExit]) -> BaseException:
        assert self.report is not None
        error: BaseException = RankFailedError(self.rank, str(self.report.exception))
        if self.report.reason == "terminated":  # not every Lightning's can be unpickled
            error = exit_with(sigterm_exception, self.status)
        if self.pickled_error is not None:
            with swallowing("unpickle a rank's exception"):
                error = pickle.loads(self.pickled_error)
        if self.report.reason == "failed" or self.report.forced or self.is_chained:
            error.__cause__ = _RankTraceback(f"in rank {self.rank}:\n\n{self.traceback}")
        return error


@dataclass
class _RankMain:
    perform: Callable[..., object]
    trainer: "Trainer"
    news: News
    directory: Path | None

    def __call__(self, *args: object, **kwargs: object) -> object:
        _blocked_in_children.set(())
        ending = _Ending(self.trainer.local_rank, None)
        try:
            result = self.perform(self.news, *args, **kwargs)
        except BaseException as error:
            debug("The launcher will raise this rank's exception.", error)
            ending.rank, ending.traceback = self.trainer.global_rank, "".join(traceback.format_exception(error))
            ending.is_chained = bool(error.__cause__ or error.__context__)
            ending.status = error.code if isinstance(error, SystemExit) else None
            with swallowing("pickle the exception for the launcher"):
                # Some exceptions pickle without complaint, and come back as something else.
                if describe(pickle.loads(pickled := pickle.dumps(error))) == describe(error):
                    ending.pickled_error = pickled
            if not self._leave_note(ending):  # torch would take a KeyboardInterrupt for success
                raise RankFailedError(ending.rank, describe(error)) from error
            if not self.news.has_joined:  # only this process's death can tell the others
                raise
            return None
        self.news.has_ended_well[self.trainer.local_rank] = True
        self._leave_note(ending)
        return result

    def _leave_note(self, ending: _Ending) -> bool:
        ending.report = last_report(self.trainer)
        with swallowing("tell the launcher how this rank has ended", OSError):
            if self.directory is not None:
                staged = self.directory / f"{self.trainer.local_rank}.partial"
                staged.write_bytes(pickle.dumps(ending))
                staged.rename(staged.with_suffix(".ending"))
                return True
        return False


@contextmanager
def _directory_for_notes() -> Iterator[Path | None]:
    directory = None
    with swallowing("make a directory for the ranks' notes", OSError):
        directory = Path(tempfile.mkdtemp())
    try:
        yield directory
    finally:
        with swallowing("remove the ranks' notes", OSError):
            if directory is not None:
                shutil.rmtree(directory)


_blocked_in_children: ContextVar[Collection[int]] = ContextVar("lightning_graceful_launcher", default=())


def start_process(process: BaseProcess, start: Callable[[], None]) -> None:
    """A rank that died of a signal before it had its handlers could not tell the others."""
    signals = _blocked_in_children.get()
    return start_with_signals_blocked(process, start, signals) if signals else start()


class Launcher:
    def __init__(self, host: Host, settings: Settings, signals: Collection[int]) -> None:
        self._host = host
        self._settings = settings
        self._news = News(host.trainer.num_devices)
        self._request = StopRequest(host.sigterm_exception)
        self._request.share(self._pass_on)
        self._listener = Listener(self._request, signals, settings.stop_signals)

    def _pass_on(self) -> None:
        self._news.tell(self._request.signal or 0, self._request.presses)
        self._request.notices.clear()  # rank 0 prints them
        self._request.answer()

    def _end_frozen_ranks(self) -> None:
        for process, is_frozen in zip(getattr(self._host.spawner, "procs", ()), self._news.frozen, strict=False):
            if is_frozen and process.is_alive():
                show_stacks_and_kill(process.pid)

    def launch(self, perform: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """``perform(news, *args, **kwargs)`` is the call in each rank."""
        trainer, forget_fit = self._host.trainer, self._host.prepare_second_fit()
        policy = "raise" if current_run() else self._settings.on_interrupt
        with interrupt_policy(policy), _directory_for_notes() as directory:
            main, result = _RankMain(perform, trainer, self._news, directory), None
            crash: Exception | None = None
            try:
                result = self._spawn(main, *args, **kwargs)
            except (ProcessExitedException, ProcessRaisedException) as error:
                crash = error
            endings = self._read_notes(directory) if directory else []
            report = endings[0].report if endings and endings[0].report else make_report(self._host, self._request)
            store_report(trainer, report)
            if (outcome := self._outcome(endings, crash)) is None:
                return result
            forget_fit()
            self._mark_interrupted(report, outcome)
            raise outcome
        return None

    def _read_notes(self, directory: Path) -> list[_Ending]:
        try:
            notes = sorted(path for path in directory.iterdir() if path.suffix == ".ending")
            return [pickle.loads(path.read_bytes()) for path in notes]
        except OSError as error:
            if not all(self._news.has_ended_well):  # or a failure would pass for success
                raise
            note_swallowed(error, "read the ranks' reports")
            return []

    def _spawn(self, main: _RankMain, /, *args: object, **kwargs: object) -> object:
        spawner, listener = self._host.spawner, self._listener
        assert spawner is not None
        with ExitStack() as undo:
            if current_run() is None:  # or the signals are an outer run's
                undo.enter_context(surviving_closed_output(lambda: self._request.is_made))
                undo.enter_context(listener.listening())
                undo.enter_context(listener.ticking(self._end_frozen_ranks))
            undo.enter_context(as_current(None))
            undo.callback(_blocked_in_children.reset, _blocked_in_children.set(listener.signals))
            start_resource_tracker(self._host.start_method, listener.signals)
            return spawner.launch(main, *args, trainer=self._host.trainer, **kwargs)

    def _outcome(self, endings: list[_Ending], crash: Exception | None) -> BaseException | None:
        ended_badly = [ending for ending in endings if ending.traceback and ending.report is not None]
        sigterm = self._host.sigterm_exception
        failed = [ending for ending in ended_badly if ending.report and ending.report.reason == "failed"]
        failures = [ending.error(sigterm) for ending in failed]
        if own := [error for error in failures if not isinstance(error, RankFailedError)]:
            return own[0]
        for ending, error in zip(failed, failures, strict=True):
            if isinstance(error, RankFailedError) and error.rank == ending.rank:  # it knows best what it lacked
                return error
        if forced := [ending for ending in ended_badly if ending.report and ending.report.forced]:
            return forced[0].error(sigterm)
        if isinstance(crash, ProcessExitedException):
            # A rank whose main thread did not answer a deadline exits with the status that its stop would have had.
            signum = crash.exit_code - 128 if self._request.signal and crash.exit_code > 128 else -crash.exit_code
            if signum in self._listener.signals:
                self._request.hear(signum)
                return self._request.take_exception()
            return RankFailedError(self._host.local_ranks[crash.error_index], describe_exit(crash.exit_code))
        if failures or ended_badly:
            return failures[0] if failures else ended_badly[0].error(sigterm)
        return crash or (None if self._request.signal is None else self._request.take_exception())

    def _mark_interrupted(self, report: Report, error: BaseException) -> None:
        host = self._host
        host.set_status("interrupted")
        host.clear_stage()
        own = make_report(host, self._request, error)
        report = replace(report, reason=own.reason, exception=own.exception, signal=report.signal or own.signal)
        store_report(host.trainer, report)
        like_sigterm = {signal.Signals(signum).name for signum in self._listener.like_sigterm}
        host.set_received_sigterm(report.reason == "terminated" and report.signal in like_sigterm)
