"""Calls the hooks that a resume owes: the start of its epoch again, and the rest of the hook that saved."""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING

import torch

from ...base.shadowing import shadowed
from ..internals.checkpointers import save_last_file
from ..internals.host import Host

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer


class OwedHooks:
    def __init__(self, host: Host, checkpoint: Mapping[str, object]) -> None:
        self._host, self._trainer, self._pl = host, host.trainer, host.pl
        self.owes_last_file = False
        """A run that is continued may have been killed between the file that it resumes and its ``last.ckpt``."""
        self._datamodule_state = deepcopy(checkpoint.get(type(host.datamodule).__qualname__))
        states = checkpoint.get("callbacks")
        keys = [each.state_key for each in self._starters()]
        self._callback_states = {
            key: deepcopy(states[key]) for key in keys if isinstance(states, dict) and key in states
        }

    def _starters(self) -> "list[Callback]":
        callbacks = (each for each in self._host.callbacks if not isinstance(each, self._pl.callbacks.ProgressBar))
        return [each for each in callbacks if _overrides(each, self._pl.Callback, "on_train_epoch_start")]

    def start_epoch_again(self) -> None:
        """For what the hook sets up. What it does to saved state has been done once already, and is taken back."""
        trainer, hook = self._trainer, "on_train_epoch_start"
        with ExitStack() as undo:
            if self._starters() or _overrides(trainer.lightning_module, self._pl.LightningModule, hook):
                undo.callback(self._reload_states)
                undo.enter_context(_tensors_kept(trainer))
                undo.enter_context(_schedule_kept(trainer))
            undo.enter_context(silenced(trainer.loggers))
            self._host.call_hook(hook)

    def _reload_states(self) -> None:
        for callback in self._starters():
            if callback.state_key in self._callback_states:
                callback.load_state_dict(self._callback_states[callback.state_key])
        if self._datamodule_state is not None:
            self._host.call_hook_on(self._host.datamodule, "load_state_dict", self._datamodule_state)

    @contextmanager
    def only_after(self, saver: str | None, hook: str, notes: list[str]) -> Iterator[None]:
        """Silences the receivers of ``hook`` that came before the save, or all if nobody knows who saved."""
        pl, module, receivers = self._pl, self._trainer.lightning_module, self._host.receivers_of(hook)
        keys = [getattr(each, "state_key", None) if each is not module else "" for each in receivers]
        done = keys.index(saver) + 1 if saver in keys else len(receivers)
        with ExitStack() as undo:
            for number, receiver in enumerate(receivers):
                lacks_batch = (
                    number >= done
                    and hook == "on_train_batch_end"
                    and _reads_batch(getattr(receiver, hook), receiver is module)
                )
                if lacks_batch:
                    notes.append(f"{type(receiver).__name__}.{hook} comes after the save, and needs the batch")
                if self.owes_last_file and keys[number] == saver and isinstance(receiver, pl.callbacks.ModelCheckpoint):
                    undo.enter_context(shadowed(receiver, hook, partial(save_last_file, receiver)))
                elif number < done or lacks_batch:
                    undo.enter_context(shadowed(receiver, hook, None))
            yield


@contextmanager
def silenced(loggers: Iterable[object]) -> Iterator[None]:
    with ExitStack() as undo:
        for logger in loggers:
            undo.enter_context(shadowed(logger, "log_metrics", lambda *_, **__: None))
        yield


def _overrides(receiver: object, base: type, hook: str) -> bool:
    return hook in vars(receiver) or getattr(type(receiver), hook) is not getattr(base, hook)


def _reads_batch(hook: Callable[..., object], is_modules: bool) -> bool:
    """Whether it uses its ``outputs`` or ``batch``, which no checkpoint has."""
    code = getattr(getattr(hook, "__func__", None), "__code__", None)
    if code is None:
        return True
    arguments, first = inspect.getargs(code), 1 if is_modules else 3
    names = {*arguments.args[first : first + 2], *[arguments.varargs] * (len(arguments.args) < first + 2)}
    values = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    read = {name for value in values for name in (value if isinstance(value, tuple) else [value])}
    return bool(names & {*read, *code.co_cellvars}) or "locals" in code.co_names


@contextmanager
def _tensors_kept(trainer: "Trainer") -> Iterator[None]:
    def tensors() -> dict[object, torch.Tensor]:
        module, found = trainer.lightning_module, dict[object, object]()
        found.update([*module.named_parameters(), *module.named_buffers()])
        for optimizer in trainer.optimizers:
            states = getattr(optimizer, "state", {})
            found.update({(id(each), key): value for each in states for key, value in states[each].items()})
        dense = {
            key: each.detach()
            for key, each in found.items()
            if isinstance(each, torch.Tensor) and not torch.nn.parameter.is_lazy(each)
        }
        return {key: each.to_local() if hasattr(each, "to_local") else each for key, each in dense.items()}

    states = [
        (each.state, {key: dict(value) for key, value in each.state.items()})
        for each in trainer.optimizers
        if hasattr(each, "state")
    ]
    kept = {key: each.to("cpu", copy=True) for key, each in tensors().items()}
    yield
    for state, before in states:
        state.update(before)
    for key, tensor in tensors().items():
        if key in kept and kept[key].shape == tensor.shape:
            tensor.copy_(kept[key])


@contextmanager
def _schedule_kept(trainer: "Trainer") -> Iterator[None]:
    groups = [
        (group, {key: deepcopy(group[key]) for key in group if key != "params"})
        for each in trainer.optimizers
        for group in each.param_groups
    ]
    schedulers = [
        (config.scheduler, deepcopy(config.scheduler.state_dict())) for config in trainer.lr_scheduler_configs
    ]
    yield
    for scheduler, state in schedulers:
        scheduler.load_state_dict(state)
    for group, settings in groups:
        group.update(settings)
