"""Notices a stop that does not arrive and a run that does not move, and forces an end where a setting asks for one."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..base.clock import monotonic
from ..base.console import announce, is_notebook_kernel, last_words
from ..base.log import swallowing
from ..base.process import die_by
from ..base.report import Deadline, Forced
from ..base.stacks import all_stacks, place_of
from .guardian import Guardian
from .peers import Alone
from .request import ANSWER_SECONDS
from .run import Run
from .shutdown import make_report

SLOW_STOP_SECONDS = 10.0
# A stop that has reached its safe point is saving, which `stop_timeout` must not cut short unless it hangs.
SAVING_SECONDS = 600.0
# How long the ranks get to find out who is behind, before each goes on by itself.
_INQUIRY_SECONDS = 5.0
# Time in which the process was suspended, by Ctrl+Z or a scheduler, does not count.
_LONGEST_TICK_SECONDS = 1.0


class Watchdog:
    """``tick`` runs on the listener's thread. The main thread only counts the run's ``progress``."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._request = run.request
        self._stop_limit = run.settings.stop_timeout or math.inf
        self._stall_limit = run.settings.stall_timeout or math.inf
        self._guardian: Guardian | None = None
        self._ticked_at = monotonic()
        self._waited = self._idle = self._asked = 0.0
        self._seen = (0, 0)
        self._has_started = self._has_told = self._has_shown = self._has_given_up = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        listener = self._run.listener
        with ExitStack() as undo:
            if self._run.settings.has_deadline:
                listener.allow_interruption()
                if not is_notebook_kernel():
                    self._guardian = undo.enter_context(Guardian.guarding(listener.inlets, listener.stop_signals()))
            self.tick()  # the guardian must know its times before any hook runs
            undo.enter_context(listener.ticking(self.tick))
            yield

    def tick(self) -> None:
        request, now = self._request, monotonic()
        seconds, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_SECONDS), now
        self._count(seconds)
        deadline, left = self._next_deadline()
        if self._guardian is not None:
            once_signalled = self._stop_limit if not request.is_made and not request.is_ending else math.inf
            grace = ANSWER_SECONDS + (0 if isinstance(self._run.peers, Alone) else _INQUIRY_SECONDS)
            self._guardian.allow(max(left, 0) + grace, once_signalled + grace)
        if self._waited > SLOW_STOP_SECONDS and not (self._has_told or request.is_ending or request.forced):
            self._has_told = True
            self._say(f"No safe point after {SLOW_STOP_SECONDS:g} s. The run is at {place_of(request.thread)}.")
        if (unanswered := request.unanswered) is not None:
            self._give_up(unanswered)
        elif left <= 0 and request.forced is not None and not request.is_ending:
            self._give_up(request.forced)  # the user's code has swallowed the exception
        elif left <= 0:
            self._asked += seconds
            if request.is_ending or self._asked > _INQUIRY_SECONDS or not self._run.peers.inquire(deadline):
                self.show_stacks(deadline)
                self.force(deadline)

    def _count(self, seconds: float) -> None:
        request, seen = self._request, (self._run.progress, self._run.peers.progress)
        # Starting the ranks and waiting for them to leave have deadlines of their own.
        is_shielded = request.is_shielded
        self._has_started = self._has_started or not is_shielded
        is_excused = not self._has_started or (is_shielded and request.is_ending)
        self._idle = 0 if is_excused or seen != self._seen else self._idle + seconds
        self._seen = seen
        if request.is_made:
            self._waited += min(seconds, request.waited)

    def _next_deadline(self) -> tuple[Deadline, float]:
        request = self._request
        stop, stall = self._stop_limit - self._waited, self._stall_limit - self._idle
        if request.is_ending:
            stop = max(self._stop_limit, 0 if request.forced else SAVING_SECONDS) - min(self._idle, self._waited)
        if not request.is_made:
            stop = math.inf
        if request.is_urgent and request.forced is not None:  # the main thread has its time to answer first
            stop, stall = max(stop, ANSWER_SECONDS), max(stall, ANSWER_SECONDS)
        return ("stop_timeout", stop) if stop <= stall else ("stall_timeout", stall)

    def show_stacks(self, deadline: Deadline) -> None:
        if deadline == "stall_timeout" and not self._has_shown:
            self._has_shown = True
            self._say(f"No progress for {self._stall_limit:g} s.\n{all_stacks()}{self._run.workers.stacks()}".rstrip())

    def force(self, deadline: Deadline, rank_behind: str | None = None) -> None:
        run, request = self._run, self._request
        behind = "; ".join(filter(None, (rank_behind, run.workers.awaited())))
        how = Forced(deadline, place_of(request.thread), behind or None)
        self._waited = self._idle = self._asked = 0.0
        if request.is_ending and rank_behind:  # it is enough that the collectives are released
            self._say(f"{how}.")
            request.note_forced(how)
        else:
            self._say(f"{how}. {'Skipping this step of the shutdown' if request.is_ending else 'Stopping at once'}.")
            request.force(how)
            run.listener.interrupt()
        run.peers.release()

    def _give_up(self, how: Forced) -> None:
        """The main thread does not answer, so this thread does what is left to do."""
        run, is_deadline = self._run, how.by != "Ctrl+C"
        if self._has_given_up:
            return None
        self._has_given_up = True
        if self._guardian is not None:
            self._guardian.allow(run.settings.rank_timeout + 10 * ANSWER_SECONDS, math.inf)
        run.workers.kill()
        if is_notebook_kernel():  # its main thread raises if it ever comes back
            return announce("The kernel is stuck in native code. Restart it if it does not come back.")
        error = self._request.exception()
        stacks = all_stacks() if is_deadline and not self._has_shown else ""
        last_words(f"{stacks}{run.peers.label}{how}. The main thread does not answer. Ending the process.")
        if is_deadline:  # a user who keeps pressing waits for no storage
            with swallowing("write the report"):
                run.host.write_report(make_report(run.host, self._request, error))
        run.peers.abandon(is_patient=is_deadline)
        if isinstance(error, KeyboardInterrupt):
            die_by(signal.SIGINT)
        os._exit(int(error.code or 1) if isinstance(error, SystemExit) else 1)

    def _say(self, text: str) -> None:
        announce(self._run.peers.label + text, on_every_rank=True)
