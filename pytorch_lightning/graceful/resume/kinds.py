"""The kinds of loader, and what is particular to torch's and to torchdata's."""

from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from .stored import State

Kind = Literal["indexed", "stateful", "replayed"]


def kind_of(loader: object) -> Kind:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return "stateful"
    if isinstance(loader, DataLoader) and is_plain_loader(loader) and not isinstance(loader.dataset, IterableDataset):
        return "indexed"
    return "replayed"


def is_plain_loader(loader: object) -> bool:
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__


def is_torchdata(loader: object) -> bool:
    return isinstance(loader, DataLoader) and hasattr(loader, "next_iter_state")


def worker_count(loader: Any) -> int:
    return int(loader.num_workers) if is_plain_loader(loader) or is_torchdata(loader) else 0


def persistent_iterator(loader: Any) -> Any:
    iterator = loader._iterator if worker_count(loader) and loader.persistent_workers else None
    return None if isinstance(iterator, EndedIterator) else iterator


class EndedIterator:
    """Holds the place of a StatefulDataLoader's last iterator until the next epoch.

    Without one, the loader would start a pass, and draw random numbers, as soon as a checkpoint asks for its state.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def state_dict(self) -> State:
        return self._state

    def _reset(self, loader: Any) -> None:
        loader._iterator = loader._get_iterator()


def is_replayed_by_torchdata(iterator: Any) -> bool:
    snapshots = getattr(iterator, "_snapshot", {}).get("_worker_snapshots", {}).values()
    return any(
        state["fetcher_state"] is not None
        and state["fetcher_state"]["dataset_iter_state"] is None
        and state["dataset_state"] is None
        for state in snapshots
        if state is not None
    )
