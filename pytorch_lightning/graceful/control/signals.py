"""Turns the process's signals into requests on a ``StopRequest``, for the length of one call.

Python runs a handler only when the main thread is between two bytecodes, which may be never. The wakeup fd gets a
byte at once, so a thread reads that too. Each byte is read by exactly one of the two, so no press counts twice.
"""

import os
import selectors
import signal
import socket
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from ..base.console import announce
from ..base.log import debug, located, swallowing
from ..base.process import CAN_BLOCK, blocked, die_by, is_main_thread
from .request import StopRequest

_WAKE = b"\0"
# Interrupts the main thread without meaning a stop. A process that has no handler for it ignores it.
_INTERRUPTION = int(getattr(signal, "SIGURG", 0))

Handler = Callable[[int, FrameType | None], object] | int | None


class Listener:
    def __init__(self, request: StopRequest, signals: Collection[int], like_sigterm: Collection[int] = ()) -> None:
        self.request = request
        self.signals = set(signals)
        # For these, a handler that was there before is called, and the run stops too.
        self.like_sigterm = {signal.SIGTERM, *like_sigterm} - {signal.SIGINT}
        self.deferred: set[int] = set()
        self._passed_on: set[int] = set()
        self._deferred_error: BaseException | None = None
        self._ticks: list[Callable[[], None]] = []
        self._on_main_thread = is_main_thread()
        self._handlers: dict[int, _Handler] = {}
        self._remembered: dict[int, Handler] = {}
        self._previous_wakeup_fd = -1
        self._reading = threading.RLock()
        self._announcing = threading.Lock()
        self._unhandled: set[int] = set()
        self._arrived: set[int] = set()
        self._is_watching = False
        self.has_ended = False
        self._ignores_afterwards = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._finish_deferred)
            # So late that no default handler can interrupt the rest of the clean-up.
            undo.callback(self._restore_handlers)
            undo.callback(self._drop_later_handlers)
            self._own, self._wakeup = _socket_pair(undo)
            self._copies, self.relay = _socket_pair(undo)
            self.inlets = (self._own, self._copies)
            self._is_watching = True
            if self._on_main_thread:
                self._previous_wakeup_fd = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
                undo.callback(self._restore_wakeup_fd)
                _installed.append(self)
                undo.callback(_installed.clear)
                self.take_handlers()
            thread = threading.Thread(target=located(self._watch), name="lightning-graceful-signals", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._is_watching = False
                self._wake()
                thread.join(timeout=1)
                # Unlike close, this reaches the copies of the socket that forked workers hold.
                with suppress(OSError):
                    self._copies.shutdown(socket.SHUT_RD)
                self.read()

    @contextmanager
    def ticking(self, tick: Callable[[], None]) -> Iterator[None]:
        """Have ``tick`` called on the thread, a few times a second."""
        self._ticks.append(tick)
        try:
            yield
        finally:
            self._ticks.remove(tick)

    def defer(self, signum: int) -> None:
        """Make a signal a stop although it has a handler, which is not called before ``call_deferred``."""
        self.signals.add(signum)
        self.deferred.add(signum)

    def call_deferred(self) -> None:
        """What such a handler raises is what the call ends with, once the shutdown is over."""
        for signum in (self.deferred & {self.request.signal, *self._arrived}) - self._passed_on:
            self._passed_on.add(signum)
            if signum in self._handlers and callable(previous := self._handlers[signum].previous):
                try:
                    previous(signum, sys._getframe())
                except BaseException as error:
                    debug("A deferred signal handler has raised. The call will end with that.", error)
                    self._deferred_error = error

    def _finish_deferred(self) -> None:
        self.call_deferred()
        if self._deferred_error is not None:
            raise self._deferred_error

    def ignore_afterwards(self) -> None:
        """Leave the signals ignored when the call ends."""
        self._ignores_afterwards = True

    def stop_signals(self) -> list[int]:
        return [signum for signum in self.signals if self._is_ours(signum)]

    def allow_interruption(self) -> None:
        if self._on_main_thread and CAN_BLOCK and _INTERRUPTION not in self._handlers:
            self._take(_INTERRUPTION)

    def interrupt(self) -> None:
        """Make the main thread leave a wait, and raise if the request is urgent."""
        if _INTERRUPTION in self._handlers:
            signal.pthread_kill(self.request.thread, _INTERRUPTION)

    def _take(self, signum: int) -> None:
        self._handlers[signum] = _Handler(self, signal.getsignal(signum))
        signal.signal(signum, self._handlers[signum])

    def take_handlers(self) -> None:
        """Install our handler for each signal that nobody else is in charge of."""
        if not self._on_main_thread:
            return
        for signum in self.signals:
            if signal.getsignal(signum) is not self._handlers.get(signum) and self._is_ours(signum):
                self._take(signum)

    def remember_handlers(self) -> None:
        """As in stock Lightning, a handler that a hook installs from here on ends with the call."""
        if self._on_main_thread:
            signals = signal.valid_signals() - {getattr(signal, "SIGCHLD", None)}
            self._remembered = {signum: signal.getsignal(signum) for signum in signals}

    def _is_ours(self, signum: int) -> bool:
        current = signal.getsignal(signum)
        if isinstance(current, _Handler) or (callable(current) and signum in self.like_sigterm | self.deferred):
            return True
        return current is (signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)

    def _drop_later_handlers(self) -> None:
        for signum, handler in self._remembered.items():
            if handler is not None and signal.getsignal(signum) is not handler:
                signal.signal(signum, handler)

    def _restore_handlers(self) -> None:
        for signum, handler in self._handlers.items():
            previous = signal.SIG_IGN if self._ignores_afterwards else handler.previous
            if signal.getsignal(signum) is handler:
                signal.signal(signum, previous)
        self.has_ended = True

    def _restore_wakeup_fd(self) -> None:
        current = signal.set_wakeup_fd(self._previous_wakeup_fd)
        if current != self._wakeup.fileno():
            signal.set_wakeup_fd(current)

    def read(self) -> None:
        """Move what has arrived into the ``StopRequest``."""
        with self._reading:
            arrived = _pending(self._own)
            # On Windows that number is a socket's, and may be some file's too.
            if arrived and self._previous_wakeup_fd != -1 and os.name == "posix":
                with suppress(OSError):
                    os.write(self._previous_wakeup_fd, arrived)
            for signum in arrived:
                if signum in self.signals and self._is_ours(signum):
                    self._unhandled.add(signum)
                    self.request.receive(signum)
            for signum in _pending(self._copies):
                if signum in self.signals and self._is_ours(signum):
                    self.hear(signum)

    def hear(self, signum: int, presses: int = 0) -> None:
        """Take word of a signal that went to another process, and interrupt the main thread if it cannot wait."""
        with self._reading:
            if not self.request.hear(signum, presses):
                return
        self._wake()
        urgent = int(signal.SIGINT) if presses > 1 else signum
        main_thread = threading.main_thread().ident
        if (
            self.request.is_urgent
            and CAN_BLOCK
            and main_thread
            and signal.getsignal(urgent) is self._handlers.get(urgent)
        ):
            signal.pthread_kill(main_thread, urgent)

    def handle(self, signum: int) -> None:
        with self._reading:
            self._arrived.add(signum)
            self.read()
            if signum not in self._unhandled:  # someone has replaced the wakeup fd
                self.request.receive(signum)
            self._unhandled.discard(signum)
        self._wake()

    def flush_notices(self) -> None:
        with self._announcing:
            while self.request.notices:
                announce(self.request.notices.popleft())

    def _wake(self) -> None:
        with suppress(OSError):
            self.relay.send(_WAKE)

    def _watch(self) -> None:
        # Not select.select, which refuses descriptors above 1023.
        with selectors.DefaultSelector() as selector:
            selector.register(self._own, selectors.EVENT_READ)
            selector.register(self._copies, selectors.EVENT_READ)
            while self._is_watching:
                self.read()
                self.flush_notices()
                for tick in tuple(self._ticks):
                    with swallowing("check the deadlines"):  # signals must still be read
                        tick()
                # Another reader may take the byte that was meant to wake this thread, hence the timeout.
                if self._is_watching:
                    selector.select(timeout=0.25)


class _Handler:
    def __init__(self, listener: Listener, previous: Handler) -> None:
        self._listener = listener
        self._is_chaining = False
        self.previous = previous

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        listener, request = self._listener, self._listener.request
        if self._is_chaining:  # the user's handler calls the one that it replaced
            return
        if listener.has_ended:  # someone saved this handler during the call, and still uses it
            if callable(self.previous):
                self.previous(signum, frame)
            elif signal.getsignal(signum) is self and signum in listener.signals:
                die_by(signum)
            return
        if signum in listener.signals:
            listener.handle(signum)
        if signum != signal.SIGINT and signum not in listener.deferred and callable(self.previous):
            self._is_chaining = True
            try:
                self.previous(signum, frame)
            finally:
                self._is_chaining = False
        if request.is_urgent and not _is_in_finalizer(frame):
            raise request.take_exception()


def _is_in_finalizer(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


def _socket_pair(undo: ExitStack) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        undo.enter_context(end).setblocking(False)
    return pair


def _pending(reader: socket.socket) -> bytes:
    try:
        return reader.recv(4096)
    except OSError:
        return b""


# Handlers belong to the process, so at-fork hooks find the listener that installed them here, not in a run.
_installed: list[Listener] = []
_forking = threading.local()


def _before_fork() -> None:
    # A child that was signalled before it had dropped our wakeup fd would stop its parent's run.
    _forking.undo = ExitStack()
    for listener in _installed:
        _forking.undo.enter_context(blocked(listener.signals))
        # A child that was forked in the middle of our message would find its stderr locked for ever.
        if listener._announcing.acquire(timeout=1):
            _forking.undo.callback(listener._announcing.release)


def _after_fork_in_child() -> None:
    while _installed:
        listener = _installed.pop()
        listener._restore_wakeup_fd()
        listener._restore_handlers()
    _forking.undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _forking.undo.close(), after_in_child=_after_fork_in_child
    )
