"""Digests of what a ``fit`` trains on, from what the script has handed over. No code of the user's is called."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from ...base.hydra import current_hydra_job
from ...state.objects import fingerprints
from ...storage.header import digest

_MOST_VALUES = 32
_MOST_PARTS = 8
_DAY = 86400
# These say how the data is served, or how far it has been read, and not what it is.
_NOT_CONTENT = re.compile("^_|batch|worker|prefetch|pin_memory|epoch|trainer|prepare_data|allow_zero|cache")
_ARRAYS = (torch.Tensor, np.ndarray)


def describe_data(source: object) -> dict[str, str]:
    """``source`` is a data module, loaders in any nesting, or a module that makes its own."""
    found: dict[str, str] = {}
    queue, seen = deque([("data", source)]), set[int]()
    while queue and len(found) < _MOST_VALUES and len(seen) < 4 * _MOST_VALUES:
        name, value = queue.popleft()
        if _is_content(value):
            found[digest(name)[:8]] = f"{fingerprints.of_attribute(_sample(value)):x}"
        elif id(value) not in seen:
            seen.add(id(value))
            queue += ((f"{name}.{key}", part) for key, part in _parts(value, is_source=value is source))
    return found


def _is_content(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, _ARRAYS) or (kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas")):
        return True
    if kind in (list, tuple) and isinstance(value, list | tuple):
        return bool(value) and not issubclass(type(value[0]), DataLoader | Dataset)
    return kind is range or _is_lasting_scalar(value)


def _is_lasting_scalar(value: object) -> bool:
    """Not one that each process or job has another of."""
    if type(value) in (int, float) and isinstance(value, int | float):
        return not (value == os.getpid() > 1000 or abs(value - time.time()) < _DAY)
    if not issubclass(type(value), str | os.PathLike):
        return False
    text, hydra = str(value), current_hydra_job()
    passing = (os.environ.get("SLURM_JOB_ID"), hydra and hydra.output_directory)
    return not (os.path.basename(text).startswith("tmp") or any(each and each in text for each in passing))


def _sample(value: object) -> object:
    if type(value).__name__ == "DataFrame":
        return np.asarray(value.index)  # type: ignore[attr-defined]
    return value[:: len(value) // 256 + 1] if isinstance(value, list | tuple) and len(value) > 256 else value


def _parts(value: object, *, is_source: bool) -> Iterator[tuple[object, object]]:
    kind = type(value)
    attributes: Mapping[str, object] = getattr(value, "__dict__", {}) if is_source or _holds_data(kind) else {}
    if kind in (list, tuple) and isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_PARTS])
    elif kind is dict and isinstance(value, dict):
        yield from ((key, item) for key, item in list(value.items())[:_MOST_PARTS] if _holds_data(type(item)))
    elif issubclass(kind, DataLoader):
        yield from ((key, attributes.get(key)) for key in ("dataset", "sampler", "batch_sampler"))
    elif kind.__name__ == "CombinedLoader":
        yield "loaders", value.flattened  # type: ignore[attr-defined]
    elif issubclass(kind, torch.nn.Module):
        yield from ((key, item) for key, item in attributes.items() if _holds_data(type(item)))
    else:
        # A number in a sampler or a stream may be an offset that the script moves for a resume.
        has_offsets = issubclass(kind, Sampler | IterableDataset) or hasattr(kind, "__iter__")
        for key, item in attributes.items():
            if not _NOT_CONTENT.search(key) and key != "data_source" and not (has_offsets and type(item) is int):
                yield key, item


def _holds_data(kind: type) -> bool:
    return issubclass(kind, DataLoader | Dataset | Sampler)
