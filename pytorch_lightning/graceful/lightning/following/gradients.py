"""The gradients that still count at a place, and the order in which DDP adds them up.

Rank 0 gathers what each rank saves, so gradients are saved only where that is little, or there is one rank. Elsewhere
a stop waits for an optimizer step. What is left out gets a stand-in on resuming, which shows whether it was needed.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ...base.torch_internals import objects
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.stored import Bulk

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from ..internals.loops import Loops

SMALL_BYTES = 64_000_000
"""For the gradients of all ranks together."""
MOST_BATCHES_TO_WAIT = 64


class Gradients(Component):
    def __init__(self, trainer: "Trainer", loops: "Loops") -> None:
        self._trainer, self._loops = trainer, loops
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        # These keep gradients in buffers of their own, and not with the parameters.
        self._are_hidden = not kinds.isdisjoint({"FSDPStrategy", "DeepSpeedStrategy"})
        self._are_sharded = self._are_hidden or "ModelParallelStrategy" in kinds
        self._steps: _ManualSteps | None = None
        self._stand_ins = _StandIns()

    @property
    def can_save_within_accumulation(self) -> bool:
        return not self._are_sharded and (self._trainer.world_size == 1 or self._are_small())

    @property
    def awaits_step(self) -> bool:
        """Whether a module that optimizes by hand is within an accumulation that cannot be saved."""
        return self._steps is not None and not self.can_save_within_accumulation and self._steps.is_one_due()

    def _are_small(self) -> bool:
        parameters = (each for each in self._trainer.lightning_module.parameters() if each.requires_grad)
        return sum(each.nbytes for each in parameters) * self._trainer.world_size <= SMALL_BYTES

    def take_baseline(self) -> None:
        if not self._trainer.lightning_module.automatic_optimization and (self._are_sharded or not self._are_small()):
            self._steps = _ManualSteps(self._trainer, self._loops)

    def freeze(self, place: Place) -> Frozen:
        is_automatic = self._trainer.lightning_module.automatic_optimization
        if is_automatic and (place in ("epoch", "loaders", "epoch end") or not self._loops.is_accumulating):
            return lambda _: []
        return partial(self._state, is_automatic)

    def _state(self, is_automatic: bool, saving: SaveRequest) -> object:
        """By the parameters' names. One without a gradient, or with an empty one, gets a stand-in."""
        parameters = [] if self._are_hidden else list(self._trainer.lightning_module.named_parameters())
        live = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
        if not saving.is_ordinary and self.can_save_within_accumulation:
            return Bulk({name: self._unless_spent(gradient) for name, gradient in live.items()})
        if is_automatic or (self._are_hidden and self._steps is not None and not self._steps.have_all_just_stepped()):
            saving.notes.append("it was saved within an accumulation, and has none of its gradients")
            return []
        return list(live)

    def _unless_spent(self, gradient: torch.Tensor) -> torch.Tensor:
        is_spent = self._steps is not None and self._steps.has_spent(gradient)
        return torch.empty(0) if is_spent else gradient.detach().cpu()

    def public_state(self, state: object) -> object:
        """An ordinary checkpoint has only names. A branch gets gradients with the weights that they belong to."""
        return state

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved = state if isinstance(state, Mapping) else dict.fromkeys(cast("list[str]", state))
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if (gradient := saved.get(name)) is not None and gradient.numel():
                parameter.grad = gradient.to(parameter.device)
            elif name in saved:
                self._stand_ins.give_to(parameter)
        self._stand_ins.watch(self._trainer.optimizers)

    def late_notes(self) -> Iterator[str]:
        if self._stand_ins.were_needed:
            self._stand_ins.were_needed = False
            yield "the optimizer needed gradients from before the save, which this checkpoint does not have"


class _ManualSteps:
    """When each optimizer steps, and with which gradients."""

    def __init__(self, trainer: "Trainer", loops: "Loops") -> None:
        self._loops = loops
        self._began = self._loops.batch_number
        self._periods_and_batches: dict[int, tuple[int, int]] = {}
        self._spent: dict[int, dict[int, tuple[weakref.ref[torch.Tensor], int]]] = {}
        self._count = len(trainer.optimizers)
        for optimizer in trainer.optimizers:
            inner = optimizer if hasattr(optimizer, "register_step_post_hook") else vars(optimizer)["optimizer"]
            inner.register_step_post_hook(torch.compiler.disable(self._note))

    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        now = self._loops.batch_number
        _period, before = self._periods_and_batches.get(id(optimizer), (0, self._began))
        self._periods_and_batches[id(optimizer)] = now - before, now
        gradients = (each.grad for each in _parameters_of(optimizer) if each.grad is not None)
        self._spent[id(optimizer)] = {id(each): (weakref.ref(each), objects.changes_to(each)) for each in gradients}

    def is_one_due(self) -> bool:
        """That of the optimizer that steps most rarely. Before any has stepped, there may be one in each batch."""
        _, last = max(self._periods_and_batches.values(), default=(0, self._began))
        return 0 < self._loops.batch_number - last < MOST_BATCHES_TO_WAIT

    def have_all_just_stepped(self) -> bool:
        now = self._loops.batch_number
        stepped = [batch for _, batch in self._periods_and_batches.values() if batch == now]
        return len(stepped) == self._count or now == self._began

    def has_spent(self, gradient: torch.Tensor) -> bool:
        found = (spent[id(gradient)] for spent in self._spent.values() if id(gradient) in spent)
        return any(reference() is gradient and version == objects.changes_to(gradient) for reference, version in found)


class _StandIns:
    """Gradients of minus zero, which add nothing, and can be told from ones that were cleared in place."""

    def __init__(self) -> None:
        self.were_needed = False
        # None once a backward pass has added to it, which may put the sum into another tensor.
        self._given: dict[int, weakref.ref[torch.Tensor] | None] = {}
        self._hooks = ExitStack()

    def give_to(self, parameter: torch.Tensor) -> None:
        parameter.grad = torch.zeros_like(parameter).neg_()
        self._given[id(parameter)] = weakref.ref(parameter.grad)
        if parameter.requires_grad:
            self._hooks.enter_context(parameter.register_hook(lambda _: self._before_adding(parameter)))

    def watch(self, optimizers: list[torch.optim.Optimizer]) -> None:
        if not self._given:
            return
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))

    def _take(self, parameter: torch.Tensor) -> bool:
        """Whether it had a stand-in that nobody has cleared."""
        if id(parameter) not in self._given:
            return False
        given, gradient = self._given.pop(id(parameter)), parameter.grad
        if gradient is None or (given is not None and given() is not gradient):
            return False
        local = getattr(gradient, "to_local", gradient.detach)()  # a DTensor's own part
        return bool(local.any() or local.real.signbit().any())

    def _before_adding(self, parameter: torch.Tensor) -> None:
        if self._take(parameter):
            self._given[id(parameter)] = None

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self._given:
            return
        for parameter in _parameters_of(optimizer):
            self.were_needed |= self._take(parameter)
        if not self._given:
            self._hooks.close()


def _parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class GradientOrder(Component):
    """After its first step, DDP lays out its buckets in the order in which the gradients came.

    With three ranks or more, that layout decides the order of the additions.
    """

    is_of_one_rank = False

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._order: dict[int, None] = {}
        self._hooks: dict[int, RemovableHandle] = {}

    def _model(self) -> DistributedDataParallel | None:
        model = self._trainer.strategy.model
        if not isinstance(model, DistributedDataParallel) or model.static_graph or model.find_unused_parameters:
            return None
        return model if model.process_group.size() >= 3 else None

    def take_baseline(self) -> None:
        """DDP tells its layout only by a copy of all gradients, so the order is noted as they come."""
        if (model := self._model()) is None:
            return
        for number, parameter in enumerate(model.parameters()):
            if parameter.requires_grad:
                note = torch.compiler.disable(partial(self._note, weakref.ref(model), number))
                self._hooks[number] = parameter.register_post_accumulate_grad_hook(note)

    def _note(self, reference: "weakref.ref[DistributedDataParallel]", number: int, _: torch.Tensor) -> None:
        model = reference()
        if model is not None and model.require_backward_grad_sync:
            self._order[number] = None
            if len(self._order) == len(self._hooks):  # the hook that is running cannot be removed
                for other in self._hooks.keys() - {number}:
                    self._hooks.pop(other).remove()

    def freeze(self, place: Place) -> Frozen:
        return lambda _: list(self._order)

    def public_state(self, state: object) -> object:
        return state

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        """Give DDP a first step of zeros."""
        if (model := self._model()) is None:
            return
        order, parameters = cast("list[int]", state), list(model.parameters())
        if sorted(order) == [number for number, parameter in enumerate(parameters) if parameter.requires_grad]:
            model.reducer.prepare_for_forward()
            model.reducer.prepare_for_backward([])
            for number in order:
                parameters[number].backward(torch.zeros_like(parameters[number]))
            model.zero_grad()
