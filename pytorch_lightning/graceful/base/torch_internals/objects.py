"""Which attributes of torch's own objects are its machinery, and not state of a run."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch

MODULE_INTERNALS = frozenset((*vars(torch.nn.Module()), "_compiled_call_impl"))
_BARE_SIZE = len(vars(torch.nn.Module()))
_SETTINGS = frozenset((type(None), bool, int, float, str))
OPTIMIZER_INTERNALS = (
    "state",
    "param_groups",
    "defaults",
    "step",
    "_opt_called",
    "_warned_capturable_if_run_uncaptured",
)
LOADER_INTERNALS = ("_iterator", "_IterableDataset_len_called")


def module_entries(owner: object, is_apart: bool) -> Iterator[tuple[str, object, bool]]:
    """Submodules and buffers, each with whether the checkpoint has it. Of a module that it lacks, the rest too."""
    module = cast("torch.nn.Module", owner)
    yield from ((name, part, False) for name, part in list(module._modules.items()))
    for name, buffer in list(module._buffers.items()):
        yield name, buffer, not is_apart and name not in module._non_persistent_buffers_set
    if hooks := len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks):
        yield "hook count", str(hooks), False  # as text, which is compared and never restored
    if is_apart:
        yield "training", module.training, False
        yield from ((name, each, False) for name, each in list(module._parameters.items()) if each is not None)


def layer_settings(module: object, known: dict[str, object] | None) -> dict[str, object] | None:
    """Its attributes, or None if it has submodules, buffers, hooks, or more than numbers, text and tuples of these.

    ``known`` itself comes back, and sooner, if the module has just those.
    """
    held = vars(module)
    if held["_modules"] or held["_buffers"]:
        return None
    if held["_forward_hooks"] or held["_forward_pre_hooks"] or held["_backward_hooks"]:
        return None
    if known is not None and len(held) == _BARE_SIZE + len(known):
        for name, value in known.items():
            if held.get(name, held) is not value:
                break
        else:
            return known
    settings = {name: held[name] for name in held.keys() - MODULE_INTERNALS}
    for value in settings.values():
        if type(value) not in _SETTINGS and not (
            type(value) in (tuple, list) and _SETTINGS.issuperset(map(type, value))
        ):
            return None
    return {name: list(value) if type(value) is list else value for name, value in settings.items()}


def modules_by_id(root: torch.nn.Module) -> dict[int, torch.nn.Module]:
    """Those that ``modules()`` gives, in a fifth of its time."""
    found, level = {id(root): root}, [root]
    while level:
        children = [each for module in level if module._modules for each in module._modules.values()]
        level = [each for each in children if each is not None and id(each) not in found]
        found.update(zip(map(id, level), level, strict=True))
    return found


def parameters_of(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    """Their own, without those of their submodules."""
    held = (each for module in modules if module._parameters for each in module._parameters.values())
    return [each for each in held if each is not None]


def submodules_of(owner: object) -> dict[str, object]:
    return cast("dict[str, object]", vars(owner).get("_modules", {}))


def is_set_before_forward(owner: object, name: object) -> bool:
    """As a weight is under weight normalization or pruning, by a hook that knows its name."""
    hooks = vars(owner)["_forward_pre_hooks"].values() if issubclass(type(owner), torch.nn.Module) else ()
    known = (each for hook in hooks for each in getattr(hook, "__dict__", {}).values())
    return any(type(each) is str and each == name for each in known)


def is_torch_machinery(kind: type) -> bool:
    """Wrappers that shard or compile. FSDP2's classes are made from the user's, and are as much theirs."""
    is_wrapper = kind.__module__.startswith(("torch.distributed.", "torch._dynamo", "torch.nn.parallel", "deepspeed"))
    return is_wrapper and not any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def version_of(value: object) -> int:
    """Counts a tensor's changes in place."""
    return value._version if type(value) is torch.Tensor and not value.is_inference() else 0


def changes_to(tensor: torch.Tensor) -> int:
    return tensor._version
