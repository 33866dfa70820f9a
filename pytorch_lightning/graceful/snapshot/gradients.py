"""The gradients that still count at a place, and the order in which DDP adds them up."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from ..torch_internals import objects
from .part import Frozen, Place, Saving
from .stored import Bulk

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Gradients:
    """A file without them names their parameters, so that a resume can tell whether they were needed."""

    def __init__(self, trainer: "Trainer", is_accumulating: Callable[[], bool]) -> None:
        self._trainer, self._is_accumulating = trainer, is_accumulating
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._were_needed = False

    @property
    def can_save_within_accumulation(self) -> bool:
        strategy = self._trainer.strategy
        sharded = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
        return not any(kind.__name__ in sharded for kind in type(strategy).__mro__)

    def freeze(self, place: Place) -> Frozen:
        is_automatic = self._trainer.lightning_module.automatic_optimization
        is_accumulating = is_automatic and place not in ("epoch", "loaders", "epoch end") and self._is_accumulating()

        def finish(saving: Saving) -> object:
            parameters = (
                self._trainer.lightning_module.named_parameters() if is_accumulating or not is_automatic else ()
            )
            live = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
            if not saving.is_ordinary and self.can_save_within_accumulation:
                return Bulk({name: gradient.detach().cpu() for name, gradient in live.items()})
            if is_accumulating:
                saving.notes.append("it was saved within an accumulation, and has none of its gradients")
            return [] if is_accumulating or not self.can_save_within_accumulation else list(live)

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if isinstance(state, Mapping) and name in state:
                parameter.grad = state[name].to(parameter.device)
            elif isinstance(state, list) and name in state:
                parameter.grad = self._stand_ins[id(parameter)] = torch.zeros_like(parameter)
        for optimizer in self._trainer.optimizers if self._stand_ins else ():
            self._watch_first_step(optimizer)

    def _watch_first_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A gradient that is not cleared before the next step would have counted."""

        def check(*_: object) -> None:
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                stand_in = self._stand_ins.pop(id(parameter), None)
                self._were_needed |= stand_in is not None and parameter.grad is stand_in

        optimizer.register_step_pre_hook(check)

    def late_notes(self) -> Iterator[str]:
        if self._were_needed:
            self._were_needed = False
            yield "the optimizer needed gradients from before the save, which an ordinary checkpoint does not have"


class GradientOrder:
    """After its first step, DDP lays out its buckets in the order in which the gradients came.

    With three ranks or more, that layout decides the order of the additions.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def _model(self) -> DistributedDataParallel | None:
        model = self._trainer.strategy.model
        if not isinstance(model, DistributedDataParallel) or model.static_graph or model.find_unused_parameters:
            return None
        return model if model.process_group.size() >= 3 else None

    def freeze(self, place: Place) -> Frozen:
        return self._order

    def _order(self, saving: Saving) -> list[int]:
        if (model := self._model()) is None or not saving.is_on_all_ranks:
            return []
        numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
        return [numbers[id(parameter)] for parameter in objects.bucket_order(model)]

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
