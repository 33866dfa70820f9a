"""Calls a hook on one receiver at a time, which Lightning cannot do, and remembers who is still owed one."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from ...base.report import NamedStep
from ...base.shadowing import shadowed
from ..saving.exports import keeping_replaced_files
from .host import Host


class Hooks:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._trainer = host.trainer
        self._owed_train_end: deque[object] = deque()
        self._began = time.time()
        self._closed: set[int] = set()

    # A normal run. Lightning makes the calls, and we see how far it gets.

    @contextmanager
    def starting_training(self) -> Iterator[None]:
        waiting, owed = self._receivers("on_train_start"), self._owed_train_end
        owed.clear()
        with self.as_each_gets("on_train_start", lambda: owed.append(waiting.popleft()) if waiting else None):
            yield
        self._owed_train_end = self._receivers("on_train_end")

    @contextmanager
    def ending_training(self) -> Iterator[None]:
        owed = self._owed_train_end = self._receivers("on_train_end")
        with self.as_each_gets("on_train_end", lambda: owed and owed.popleft()):
            yield
        owed.clear()

    def counting_actions(self, count: Callable[[], object]) -> AbstractContextManager[None]:
        """A profiler hears of the end of every hook and every fetch."""
        return _watching(self._host.profiler, "stop", lambda *action: count())

    @contextmanager
    def closing(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, name in self._closers():
                undo.enter_context(_watching(owner, name, partial(self._note_closed, owner)))
            yield

    def _note_closed(self, owner: object, *arguments: object) -> None:
        self._closed.add(id(owner))

    @contextmanager
    def as_each_gets(self, hook: str, note: Callable[[], object]) -> Iterator[None]:
        """Lightning tells the profiler of each receiver's turn."""
        with _watching(self._host.profiler, "profile", lambda *action: f".{hook}" in str(action) and note()):
            yield

    def _receivers(self, hook: str) -> deque[object]:
        everyone = (*self._host.receivers_of(hook), self._trainer.strategy)
        return deque(receiver for receiver in everyone if callable(getattr(receiver, hook, None)))

    def _closers(self) -> list[tuple[object, str]]:
        return [*((logger, "finalize") for logger in self._trainer.loggers), (self._host.profiler, "describe")]

    # A shutdown

    def exception_steps(self, error: BaseException) -> Iterator[NamedStep]:
        strategy = self._trainer.strategy
        for receiver in [*self._host.callbacks, self._host.datamodule]:
            if receiver is not None:
                yield self._step(receiver, "on_exception", error)
        yield f"{type(strategy).__name__}.on_exception", partial(strategy.on_exception, error)

    def train_end_steps(self) -> Iterator[NamedStep]:
        if self._trainer.state.fn == "fit":
            self._trainer.training = True  # it may have been validating
        while self._owed_train_end:
            name, step = self._step(self._owed_train_end.popleft(), "on_train_end")
            yield name, partial(self._keeping_exports, step)

    def _keeping_exports(self, step: Callable[[], object]) -> None:
        with keeping_replaced_files(self._began):
            step()

    def closing_steps(self) -> Iterator[NamedStep]:
        for owner, name in self._closers():
            if id(owner) not in self._closed:
                status = ("failed",) if name == "finalize" else ()
                yield f"{type(owner).__name__}.{name}", partial(getattr(owner, name), *status)

    def _step(self, receiver: object, hook: str, *args: object) -> NamedStep:
        return f"{type(receiver).__name__}.{hook}", partial(self._host.call_hook_on, receiver, hook, *args)


class _Watcher:
    """Stands in for a method. A hook may pickle its owner, which then gets the method itself."""

    def __init__(self, method: Callable[..., object], note: Callable[..., object]) -> None:
        self._method = method
        self._note = note

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._note(*args)
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self._method,)


@contextmanager
def _watching(owner: object, name: str, note: Callable[..., object]) -> Iterator[None]:
    with shadowed(owner, name, _Watcher(getattr(owner, name), note)):
        yield
