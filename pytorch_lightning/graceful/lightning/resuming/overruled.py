"""Names the numbers for which Lightning lets a checkpoint overrule the script: rates, a schedule's length, patience."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, SupportsFloat, TypeGuard

import torch

from ..internals.host import callbacks_in

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_MOST_NAMED = 8
# Training hardly ever changes these, so they can be compared where nobody knows what the old script had set.
_CONSTANT = ("initial_lr", "max_lr", "weight_decay", "eps", "T_max", "total_steps", "step_size", "gamma", "patience")


class ScriptSettings:
    """Each is read once, before Lightning would load it."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._of_callbacks: dict[str, str] | None = None
        self._of_optimizers: dict[str, str] | None = None
        self._overruled: dict[str, str] = {}

    def read_callbacks(self) -> None:
        if self._of_callbacks is None:
            self._of_callbacks = dict(self._callbacks())

    def read_optimizers(self) -> None:
        if self._of_optimizers is None and self._trainer.optimizers:
            self._of_optimizers = dict(self._optimizers())

    def in_force(self) -> dict[str, str]:
        """As the script had set them from which the values in use come."""
        return self._script() | self._overruled

    def compare(self, earlier_script: Mapping[str, str]) -> str | None:
        """Once the checkpoint is loaded. Returns the line to print, if it has overruled an edit."""
        script, in_use = self._script(), dict([*self._callbacks(), *self._optimizers()])
        if not earlier_script:
            constant = _CONSTANT if self._trainer.lr_scheduler_configs else (*_CONSTANT, "lr")
            earlier_script = {name: value for name, value in in_use.items() if name.partition(" ")[0] in constant}
        edited = [name for name, value in script.items() if earlier_script.get(name, value) != value]
        lost = [name for name in edited if in_use.get(name, script[name]) != script[name]]
        self._overruled = {name: earlier_script[name] for name in lost}
        shown = [name for name in lost if not (name.startswith("initial_lr") and name.removeprefix("initial_") in lost)]
        texts = [
            f"{name} is {script[name]} in the script, and {in_use[name]} is in use" for name in shown[:_MOST_NAMED]
        ]
        if len(shown) > _MOST_NAMED:
            texts.append(f"and {len(shown) - _MOST_NAMED} more")
        return f"The checkpoint overrules the script, as in stock Lightning: {'; '.join(texts)}." if texts else None

    def _script(self) -> dict[str, str]:
        return (self._of_callbacks or {}) | (self._of_optimizers or {})

    def _callbacks(self) -> Iterator[tuple[str, str]]:
        callbacks = callbacks_in(self._trainer)
        for name, callback in _named(each for each in callbacks if _loads_state(type(each))):
            yield from _numbers(vars(callback), name)

    def _optimizers(self) -> Iterator[tuple[str, str]]:
        for name, optimizer in _named(self._trainer.optimizers):
            groups = getattr(optimizer, "param_groups", ())
            for number, group in enumerate(groups):
                yield from _numbers(group, f"{name}'s group {number}" if len(groups) > 1 else name)
        for name, scheduler in _named(_with_inner(each.scheduler for each in self._trainer.lr_scheduler_configs)):
            yield from _numbers(vars(scheduler), name)


def _loads_state(kind: type) -> bool:
    return sum("load_state_dict" in vars(base) for base in kind.__mro__) > 1


def _with_inner(schedulers: Iterable[object]) -> Iterator[object]:
    for scheduler in schedulers:
        yield scheduler
        lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
        yield from _with_inner(item for each in lists for item in each if hasattr(item, "optimizer"))


def _named(objects: Iterable[object]) -> Iterator[tuple[str, object]]:
    names: list[str] = []
    for each in objects:
        names.append(name := type(each).__name__)
        yield name if names.count(name) == 1 else f"{name} {names.count(name)}", each


def _numbers(values: Mapping[str, object], owner: str) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        items = list(value)[:9] if isinstance(value, tuple) or name == "milestones" else [value]  # type: ignore[call-overload]
        texts = [f"{float(item):.10g}" for item in items if _is_number(item)]
        if texts and len(texts) == len(items) and not str(name).startswith("_"):
            yield f"{name} of {owner}", ", ".join(texts)


def _is_number(value: object) -> TypeGuard[SupportsFloat]:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and value.is_cpu
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
