"""Quick questions about a module's weights."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from ...state.objects import fingerprints


def _local_parameters(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Of a sharded one, this rank's part."""
    for parameter in module.parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            local = parameter.detach()
            local = local.to_local() if hasattr(local, "to_local") else local
            if type(local) is torch.Tensor and local.layout == torch.strided and local.numel() and not local.is_meta:
                yield local


def are_finite(module: torch.nn.Module) -> bool:
    """By their extremes, which takes no memory and waits for each device once. Buffers may hold masks of -inf."""
    extremes: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for weight in _local_parameters(module):
        if weight.is_floating_point() and weight.element_size() > 1:
            extremes[weight.device, weight.dtype] += torch.aminmax(weight)
    return all(bool(torch.stack(some).isfinite().all()) for some in extremes.values())


def checksums(module: torch.nn.Module) -> list[int]:
    return [fingerprints.of_attribute(weight) for weight in _local_parameters(module)]
