"""Calls the hooks that a resume owes: the start of its epoch again, and the rest of the hook that saved."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING

import torch

from ...base.console import announce
from ...base.log import note_swallowed
from ...base.shadowing import shadowed
from ..internals.checkpointers import save_last_file
from ..internals.host import Host
from .loaded_weights import LoadedWeights, dense_parts

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer

_EPOCH_START = "on_train_epoch_start"
_FIT_STARTS = ("on_fit_start", "on_train_start")


class OwedHooks:
    def __init__(self, host: Host, checkpoint: Mapping[str, object]) -> None:
        self._host, self._trainer, self._pl = host, host.trainer, host.pl
        self._owes_last_file = False
        weights = checkpoint.get("state_dict")
        self._weight_names = set(weights) if isinstance(weights, Mapping) else set()
        self._weights: LoadedWeights | None = None
        self._open_hook, self._finished = "", 0
        self._has_batch = False
        self._datamodule_state = deepcopy(checkpoint.get(type(host.datamodule).__qualname__))
        states = checkpoint.get("callbacks")
        keys = [each.state_key for each in self._callbacks_with(_EPOCH_START, *_FIT_STARTS)]
        self._callback_states = {
            key: deepcopy(states[key]) for key in keys if isinstance(states, dict) and key in states
        }

    def owe_last_file(self) -> None:
        """A run that is continued may have been killed between the file that it resumes and its ``last.ckpt``."""
        self._owes_last_file = True

    def _callbacks_with(self, *hooks: str) -> "list[Callback]":
        callbacks = (each for each in self._host.callbacks if not isinstance(each, self._pl.callbacks.ProgressBar))
        return [each for each in callbacks if any(self._host.implements(each, hook) for hook in hooks)]

    def resume_after(self, hook: str, finished: int, *, has_batch: bool) -> None:
        """For a checkpoint from an error, which knows how many receivers of ``hook`` had returned."""
        self._open_hook, self._finished, self._has_batch = hook, finished, has_batch

    # The start of the fit

    def note_loaded_weights(self) -> None:
        """Only if a hook that is not Lightning's own can change them before training goes on."""
        receivers = (*self._host.callbacks, self._trainer.lightning_module)
        hooks = (getattr(each, hook) for each in receivers for hook in _FIT_STARTS if self._host.implements(each, hook))
        if any(not str(getattr(each, "__module__", "")).startswith(f"{self._host.lightning.name}.") for each in hooks):
            self._weights = LoadedWeights(self._trainer.lightning_module, self._weight_names)

    def are_weights_swapped(self) -> bool:
        return self._weights is not None and not self._weights.are_in_place

    def undo_swap_at_start(self) -> None:
        """The run that is continued had called these hooks long before its save."""
        if self._weights is not None:
            self._weights.put_back()
            self._reload_states(self._callbacks_with(*_FIT_STARTS))
            announce("A hook has changed the weights as the fit began. The run goes on from the saved ones.")

    def start_epoch_again(self, notes: list[str], *, is_swapped: bool) -> None:
        """For what the hook sets up. What it does to saved state has been done once already, and is taken back."""
        trainer, starters = self._trainer, self._callbacks_with(_EPOCH_START)
        with ExitStack() as after_undo, ExitStack() as undo:
            if starters or self._host.implements(trainer.lightning_module, _EPOCH_START):
                undo.callback(self._reload_states, starters)
                undo.enter_context(_tensors_kept(trainer))
                undo.enter_context(_schedule_kept(trainer))
            undo.enter_context(silenced(trainer.loggers))
            for receiver in self._host.receivers_of(_EPOCH_START):
                try:
                    self._host.call_hook_on(receiver, _EPOCH_START)
                except Exception as error:  # stock does not call it within an epoch, so it need not be ready for that
                    note_swallowed(error, f"call {_EPOCH_START} again")
                    notes.append(
                        f"{type(receiver).__name__}.{_EPOCH_START} failed when it was called again ({error!r})"
                    )
            # In a branch a start hook may set weights for good. This hook has shown that it was only a swap.
            if is_swapped and self._weights is not None and self._weights.are_in_place:
                after_undo.callback(self._weights.put_back)

    def _reload_states(self, callbacks: "list[Callback]") -> None:
        for callback in callbacks:
            if callback.state_key in self._callback_states:
                callback.load_state_dict(deepcopy(self._callback_states[callback.state_key]))
        if self._datamodule_state is not None:
            self._host.call_hook_on(self._host.datamodule, "load_state_dict", deepcopy(self._datamodule_state))

    def drop_copies(self) -> None:
        self._weights, self._datamodule_state, self._callback_states = None, None, {}

    # The rest of the hook that saved

    @contextmanager
    def only_after(self, saver: str | None, hook: str, incomplete: Collection[int], notes: list[str]) -> Iterator[None]:
        """Silences the receivers of ``hook`` that came before the save, or all if nobody knows who saved.

        Also those whose ids are ``incomplete``: they have lost some state, without which the hook may fail.
        """
        pl, module, receivers = self._pl, self._trainer.lightning_module, self._host.receivers_of(hook)
        keys = [getattr(each, "state_key", None) if each is not module else "" for each in receivers]
        done = keys.index(saver) + 1 if saver in keys else len(receivers)
        if hook == self._open_hook:
            done = self._finished
        with ExitStack() as undo:
            for number, receiver in enumerate(receivers):
                lacks_batch = (
                    number >= done
                    and hook == "on_train_batch_end"
                    and not self._has_batch
                    and _reads_batch(getattr(receiver, hook), receiver is module)
                )
                if lacks_batch:
                    notes.append(f"{type(receiver).__name__}.{hook} comes after the save, and needs the batch")
                lacks_state = number >= done and id(receiver) in incomplete and self._host.implements(receiver, hook)
                if lacks_state:
                    notes.append(f"{type(receiver).__name__}.{hook} is left out once, since it lacks that state")
                if (
                    self._owes_last_file
                    and keys[number] == saver
                    and isinstance(receiver, pl.callbacks.ModelCheckpoint)
                ):
                    undo.enter_context(shadowed(receiver, hook, partial(save_last_file, receiver)))
                elif number < done or lacks_batch or lacks_state:
                    undo.enter_context(shadowed(receiver, hook, None))
            yield


@contextmanager
def silenced(loggers: Iterable[object]) -> Iterator[None]:
    with ExitStack() as undo:
        for logger in loggers:
            undo.enter_context(shadowed(logger, "log_metrics", lambda *_, **__: None))
        yield


def _reads_batch(hook: Callable[..., object], is_modules: bool) -> bool:
    """Whether it uses its ``outputs`` or ``batch``, which no checkpoint has."""
    code = getattr(getattr(hook, "__func__", None), "__code__", None)
    if code is None:
        return True
    arguments, first = inspect.getargs(code), 1 if is_modules else 3
    names = set(arguments.args[first : first + 2])
    if len(names) < 2 and arguments.varargs:
        names.add(arguments.varargs)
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
        return dense_parts(found)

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
