"""Calls a hook on one receiver at a time, which Lightning cannot do, and pairs ``on_train_start`` with its end."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..stopping.report import NamedStep
from .namespace import Namespace


class Hooks:
    def __init__(self, trainer: Any, lightning: Namespace) -> None:
        self._trainer = trainer
        self._call = lightning.get(".trainer.call")
        self._owed_train_end: deque[Any] = deque()

    def start_training(self) -> None:
        self._owed_train_end.clear()
        for receiver in self._train_receivers():
            self._owed_train_end.append(receiver)
            self._dispatch(receiver, "on_train_start")

    def end_training(self) -> None:
        """The end of a finished run. If a hook raises, the shutdown finds the rest in ``train_end_steps``."""
        self._owed_train_end = deque(self._train_receivers())
        for _, step in self.train_end_steps():
            step()

    def train_end_steps(self) -> Iterator[NamedStep]:
        while self._owed_train_end:
            yield self._step(self._owed_train_end.popleft(), "on_train_end")

    def exception_steps(self, error: BaseException) -> Iterator[NamedStep]:
        trainer = self._trainer
        for receiver in [*trainer.callbacks, trainer.datamodule]:
            if receiver is not None:
                yield self._step(receiver, "on_exception", error)
        yield f"{type(trainer.strategy).__name__}.on_exception", partial(trainer.strategy.on_exception, error)

    def _train_receivers(self) -> Iterator[Any]:
        yield from self._trainer.callbacks
        yield self._trainer.lightning_module
        yield self._trainer.strategy

    def _step(self, receiver: Any, hook: str, *args: Any) -> NamedStep:
        return f"{type(receiver).__name__}.{hook}", partial(self._dispatch, receiver, hook, *args)

    def _dispatch(self, receiver: Any, hook: str, *args: Any) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        outer_hook = module._current_fx_name
        try:
            if receiver is module:
                self._call._call_lightning_module_hook(trainer, hook, *args)
            elif receiver is trainer.strategy:
                self._call._call_strategy_hook(trainer, hook, *args)
            elif receiver is trainer.datamodule:
                self._call._call_lightning_datamodule_hook(trainer, hook, *args)
            elif callable(method := getattr(receiver, hook)):
                module._current_fx_name = hook
                with self._profiled(f"[Callback]{receiver.state_key}.{hook}"):
                    method(trainer, module, *args)
        finally:
            module._current_fx_name = outer_hook

    def _profiled(self, action: str) -> AbstractContextManager[object]:
        # During a shutdown, a profiler that is broken must not cost the callbacks their hooks.
        return nullcontext() if self._trainer.interrupted else self._trainer.profiler.profile(action)
