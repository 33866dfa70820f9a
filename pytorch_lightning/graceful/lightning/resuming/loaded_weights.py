"""The weights as the checkpoint had them, for hooks that swap others in when a fit starts."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule


def dense_parts(tensors: dict[object, object]) -> dict[object, torch.Tensor]:
    """This rank's part of each tensor that has numbers."""
    dense = {
        key: each.detach()
        for key, each in tensors.items()
        if isinstance(each, torch.Tensor) and not (torch.nn.parameter.is_lazy(each) or each.is_meta)
    }
    return {key: each.to_local() if hasattr(each, "to_local") else each for key, each in dense.items()}


class LoadedWeights:
    def __init__(self, module: "LightningModule", names: Collection[str]) -> None:
        """``names`` are those in the checkpoint. A hook may load the others, such as a frozen backbone's."""
        self._module, self._names = module, names
        self._copies = {name: each.to("cpu", copy=True) for name, each in self._weights().items()}

    def _weights(self) -> dict[object, torch.Tensor]:
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return dense_parts({name: each for name, each in tensors if name in self._names})

    def _changed(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = ((each, self._copies.get(name)) for name, each in self._weights().items())
        alike = ((each, copy) for each, copy in pairs if copy is not None and copy.shape == each.shape)
        return [(each, copy) for each, copy in alike if not _is_equal(each.cpu(), copy)]

    @property
    def are_in_place(self) -> bool:
        return not self._changed()

    def put_back(self) -> None:
        for weight, copy in self._changed():
            weight.copy_(copy)


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Lightning converts the module to its precision after loading."""
    if one.layout != torch.strided:
        return True
    coarser = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(one.to(coarser), other.to(coarser))
