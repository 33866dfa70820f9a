"""Notices that a hook has put other weights, such as an average, in the place of those that are trained."""

from typing import TYPE_CHECKING

import torch

from ...base.torch_internals.objects import modules_by_id, parameters_of
from ...state.objects.fingerprints import spaced_numbers
from ...state.values import is_dense

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_TENSORS, _NUMBERS = 8, 16


class WeightSample:
    """A few numbers of a few weights. Taking it does not wait for an accelerator."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._numbers = trainer, _sample(trainer)

    def has_changed(self) -> bool:
        # A sharded weight has another shape while it is in use.
        pairs = zip(self._numbers, _sample(self._trainer), strict=False)
        return any(before.shape == now.shape and not torch.equal(before, now.to(before)) for before, now in pairs)


def _sample(trainer: "Trainer") -> list[torch.Tensor]:
    # The module's own show a submodule that was exchanged for another.
    own = parameters_of(modules_by_id(trainer.lightning_module).values())
    trained = [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]
    chosen = (each for some in (own, trained) for each in (*some[:: len(some) // _TENSORS + 1], *some[-1:]))
    local = (getattr(each, "to_local", each.detach)() for each in chosen if not torch.nn.parameter.is_lazy(each))
    return [spaced_numbers(each, each.numel() // _NUMBERS + 1).clone() for each in local if is_dense(each)]
