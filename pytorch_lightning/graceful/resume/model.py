"""What training has changed in the model, apart from its ``state_dict``."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .stored import State


def capture_flags(module: Any) -> State:
    return {
        "training": {name: part.training for name, part in module.named_modules()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
    }


def save_model(trainer: Any, initial_flags: State, has_live_gradients: bool) -> State:
    module = trainer.lightning_module
    # Only the changes, so that a user can still freeze other layers before resuming.
    changed = {
        kind: {name: flag for name, flag in flags.items() if initial_flags[kind].get(name) != flag}
        for kind, flags in capture_flags(module).items()
    }
    parameters = module.named_parameters() if has_live_gradients else ()
    gradients = {name: parameter.grad.detach().cpu() for name, parameter in parameters if parameter.grad is not None}
    return changed | {"gradients": gradients, "gradient_order": _gradient_order(trainer.strategy.model)}


def restore_model(trainer: Any, saved: State) -> None:
    _repeat_gradient_order(trainer.strategy.model, saved["gradient_order"])
    for name, part in trainer.lightning_module.named_modules():
        part.training = saved["training"].get(name, part.training)
    for name, parameter in trainer.lightning_module.named_parameters():
        parameter.requires_grad = saved["requires_grad"].get(name, parameter.requires_grad)
        if name in saved["gradients"]:
            parameter.grad = saved["gradients"][name].to(parameter.device)


def _gradient_order(model: Any) -> list[int]:
    """After its first step, DDP lays out its buckets in the order in which the gradients came."""
    if not isinstance(model, DistributedDataParallel) or model.static_graph or model.find_unused_parameters:
        return []
    model.reducer._rebuild_buckets()  # in case the stop came right after that first step
    buckets = model.reducer._get_zeros_like_grad_buckets()
    numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
    return [numbers[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]


def _repeat_gradient_order(model: Any, order: list[int]) -> None:
    """Give DDP a first step of zeros. With three ranks or more, the layout decides the order of the additions."""
    if not isinstance(model, DistributedDataParallel) or model.static_graph or model.find_unused_parameters:
        return
    parameters = list(model.parameters())
    reduced = [number for number, parameter in enumerate(parameters) if parameter.requires_grad]
    if model.process_group.size() < 3 or sorted(order) != reduced:
        return
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for number in order:
        parameters[number].backward(torch.zeros_like(parameters[number]))
    model.zero_grad()
