"""The interface of one kind of saved state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from ..base.log import note_swallowed

Place = Literal["epoch", "loaders", "batch", "batch end", "validation", "validation end", "epoch end"]
"""What comes next: an epoch, the start of its loaders, a batch, or the validation that may follow a batch. The three
ends stand for the rest of a hook in which a checkpoint was saved, and what follows that hook."""


@dataclass(kw_only=True)
class SaveRequest:
    """One snapshot in the making. Its ``notes`` are the reasons why resuming from it will not be exact."""

    is_ordinary: bool
    """For a checkpoint that Lightning would have written anyway, which gets no batch and no gradients."""
    is_ending: bool
    is_on_all_ranks: bool
    timeout: float
    path: str
    saver: str | None = None
    """The ``state_key`` of the ``ModelCheckpoint`` that saves."""
    limit: float = 0
    """In bytes, for one attribute or one loader's own state."""
    loader_states: Mapping[int, object] = field(default_factory=dict)
    """What the stateful loaders have just told Lightning, by their ids, so that they need not be asked again."""
    has_loader_states: bool = False
    """Whether the file has those states already, as it has rank 0's."""
    is_cut_short: bool = False
    """Work was done since the parts were frozen."""
    notes: list[str] = field(default_factory=list)


Frozen = Callable[[SaveRequest], object]


@runtime_checkable
class Perishable(Protocol):
    """A frozen state that has not copied all that it needs."""

    def is_intact(self) -> bool: ...


class Component(ABC):
    is_of_one_rank = True
    """Then a rank that the saved run did not have starts without it. Otherwise it gets another rank's."""

    def take_baseline(self) -> None:  # noqa: B027
        """After ``on_train_start``, in every life. A part may save only what has changed since."""

    @abstractmethod
    def freeze(self, place: Place) -> Frozen:
        """Keep what the run may change before it is saved. This happens often, so the rest waits for the result's call.

        Neither disturbs the run. The state in the end is a plain value.
        """

    def state_dict(self, place: Place, saving: SaveRequest) -> object:
        """The state as it is now."""
        return self.freeze(place)(saving)

    def public_state(self, state: object) -> object | None:
        """What of a state may go into an ordinary checkpoint, which people publish, and what a branch gets.

        That is counters, generators, digests and single numbers. None leaves the component out.
        """
        return None

    @abstractmethod
    def load_state_dict(self, state: object, notes: list[str]) -> None:
        """Each note is a reason why the resume is not exact."""


@contextmanager
def noting_errors(what: str, notes: list[str]) -> Iterator[None]:
    """An error in our bookkeeping never fails a run. The note leaves out its message, which may quote data."""
    try:
        yield
    except Exception as error:
        note_swallowed(error, f"keep the books: {what}")
        notes.append(f"{what} ({type(error).__name__})")
