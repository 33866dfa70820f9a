"""One pass over one training or validation loader, and all that it takes to get to the same place again."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, Protocol, TypedDict, TypeVar, runtime_checkable

from torch.utils.data import DataLoader, IterableDataset

from ...base.torch_internals import loader_iterators
from ...base.torch_internals.loader_iterators import LoaderIterator
from ..changes import Changes, Kind
from ..component import SaveRequest
from ..objects.fingerprints import Checks
from ..objects.recording import DATA_LIMITS
from ..objects.restoring import Restorer
from ..objects.tracker import ObjectTracker, global_changes
from ..objects.walk import Scope
from ..values import Unstorable, dumps
from .own_states import OwnStates
from .worker_states import MOST_AHEAD, StateLost, WorkerSetup, WorkerStates, worker_states_of

LoaderKind = Literal["indexed", "stateful", "replayed"]
OwnState = bytes | Literal["in the file", "withheld"] | None
"""What a loader's ``state_dict`` gave. Lightning puts rank 0's into the file."""
T = TypeVar("T")
WORKERS_LOST = "the state of a loader's workers could not be saved"
# A replay is faithful only with the random state before each fetch, since the steps between them draw too.
_MOST_FETCH_STATES = 100
_MOST_SAVED_GENERATORS = 500


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object) -> None: ...


def kind_of(loader: object) -> LoaderKind:
    if isinstance(loader, Stateful):
        return "stateful"
    return "indexed" if loader_iterators.is_plain_loader(loader) and not is_stream(loader) else "replayed"


def is_stream(loader: object) -> bool:
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


class PoolState(TypedDict):
    base_seed: int | None
    states: list[Changes | None] | None
    are_reused: bool


class PassState(TypedDict):
    origin: Changes
    first_fetch: Changes | None
    fetch_states: list[Changes]
    """From before each of the last fetches."""
    fetched: int
    ahead: int
    """How many of the fetched batches were not trained on."""
    is_exhausted: bool
    checks: dict[int, int]
    """The checksum of the first so many batches, or of their indices."""
    workers_at_start: PoolState
    workers: PoolState
    own_state: OwnState
    held: bytes | None
    """The batches ahead, which a loader's own state is past."""


NEW_POOL = PoolState(base_seed=None, states=None, are_reused=False)


@dataclass(kw_only=True)
class Source:
    """A loader, with what all of its passes need."""

    loader: Iterable[object]
    kind: LoaderKind
    tracker: ObjectTracker
    restorer: Restorer
    own_states: OwnStates
    scope: Callable[[], Scope]
    lookahead: int = 0
    """How many batches Lightning fetches before their step."""
    has_siblings: bool = False
    follows_workers: bool = True
    """False where no checkpoint can need their states."""
    opening: "Pass | None" = None


def own_state_of(loader: object, saving: SaveRequest) -> OwnState:
    if saving.has_loader_states:
        return "in the file"
    with suppress(KeyError, Unstorable):
        return dumps(saving.loader_states[id(loader)], saving.limit)
    return None


class _Skipping:
    """Apart from the pass, since the iterator refers to it, and must not keep the pass alive."""

    def __init__(self, saved_checks: dict[int, int]) -> None:
        self.checks, self._saved_checks = Checks(), saved_checks
        self.is_refused = False

    def may_skip(self) -> bool:
        self.is_refused = not self.checks.begins_as(self._saved_checks)
        return not self.is_refused


@dataclass(frozen=True)
class PassPosition:
    most_fetches: int
    """How many more can be taken back."""
    fetched: int
    fields: dict[str, object]


class Pass(Iterator[object]):
    def __init__(
        self, source: Source, workers: PoolState = NEW_POOL, skip: int = 0, saved_checks: dict[int, int] | None = None
    ) -> None:
        """It skips only if it begins with the batch that ``saved_checks`` know."""
        self.source, self.loader, self.kind = source, source.loader, source.kind
        self.iterator: Iterator[object] = iter(())
        self.built: LoaderIterator | None = None
        self.served = 0
        self.held: deque[object] = deque()
        self.reports_warnings = False
        self._workers, self._skip = workers, skip
        self._skipping = _Skipping(saved_checks or {})
        self.loaded_state: object | None = None
        """The loader's own, until the first fetch. Before that, a loader may not know it well enough to be asked."""
        self._undrawn: Changes = {}
        self._in_process = not loader_iterators.worker_count(self.loader)
        self._may_run_ahead = bool(source.lookahead or source.has_siblings)
        self._recent: deque[object] = deque()
        self.checks = self._skipping.checks
        self.begin()

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # A dataset can refer to the Trainer, which is then pickled for spawned workers. Lightning drops iterators too.
        return type(None), ()

    def begin(self) -> None:
        """Also when a hook iterates a persistent loader, which starts our iterator over."""
        self._origin = global_changes() | self.source.tracker.changes(DATA_LIMITS)
        self.first_fetch: Changes | None = None
        self.fetched = self._skipped = 0
        self.checks.restart({}, 0)
        self.fetch_states: deque[Changes] = deque(
            maxlen=MOST_AHEAD + 1 if self.kind == "indexed" else _MOST_FETCH_STATES
        )
        self.is_exhausted = self.has_failed = self._is_rewound = False
        self._notes_fetch_states = self._in_process
        self._only_counts = self._has_begun = False

    def open(self) -> None:
        if (running := loader_iterators.persistent_iterator(self.loader)) is not None:
            self._workers = PoolState(base_seed=None, states=None, are_reused=True)
            self._follow(running)
        self.while_opening(lambda: setattr(self, "iterator", iter(self.loader)))

    def while_opening(self, build: Callable[[], T]) -> T:
        self.source.opening = self
        try:
            return build()
        finally:
            self.source.opening = None

    def adopt(self, iterator: LoaderIterator) -> None:
        """Called with the loader's new iterator, before that starts any worker."""
        if self._workers["base_seed"] is not None:
            loader_iterators.set_base_seed(iterator, self._workers["base_seed"])
        if self._workers["are_reused"]:  # reused workers need no new seed, so the one just drawn must not count
            kinds = (Kind.GLOBAL, Kind.GENERATOR)
            self.source.restorer.put_back({path: each for path, each in self._origin.items() if each.kind in kinds})
        self.source.restorer.put_back(self._undrawn)
        self._follow(iterator)
        count, collate_fn = loader_iterators.workers_of(iterator), vars(self.loader)["collate_fn"]
        # A replay takes new workers through the whole pass again, and needs nothing of the old ones.
        is_needed = self.kind != "replayed" or loader_iterators.has_persistent_workers(self.loader)
        if count and is_needed and self.source.follows_workers:
            # A loader that builds its iterator late has just told its dataset where to begin, and that must stay.
            is_told = self._has_begun and not loader_iterators.has_persistent_workers(self.loader)
            baseline = None if is_told else self.source.tracker.baseline
            outlives = loader_iterators.outlives_loaded_state(self.loader)
            setup = WorkerSetup(count, collate_fn, self.source.scope, baseline, self.reports_warnings, outlives)
            WorkerStates(iterator, setup, self._workers["states"])

    def _follow(self, iterator: LoaderIterator) -> None:
        self.built = iterator
        if self.kind == "indexed":
            loader_iterators.watch_indices(iterator, self._skip, self.checks.add_indices, self._skipping.may_skip)

    def skip_ahead(self) -> bool:
        """Workers have done that already, as they were given their first tasks. False if it has begun otherwise."""
        if self.built is not None:
            loader_iterators.skip_now(self.built)
        if not self._skipping.is_refused:
            self.fetched = self._skipped = self._skip
        return not self._skipping.is_refused

    def fetch(self, is_served: bool = True) -> object:
        """A batch that is only replayed, or is to be held, is not served."""
        if is_served and self.held:
            self.served += 1
            return self.held.popleft()
        if not self._only_counts:
            self._before_fetch()
        try:
            batch = next(self.iterator) if self._has_begun else self._begin_fetching()
        except StopIteration:
            self.is_exhausted = True
            if self._notes_fetch_states and self.fetch_states:
                self.fetch_states.pop()
            raise
        except BaseException:
            self.has_failed = True
            raise
        self.fetched += 1
        if not self._only_counts:
            self._after_fetch(batch)
        self.served += is_served
        return batch

    __next__ = fetch

    def _begin_fetching(self) -> object:
        """A loader whose ``__iter__`` is a generator builds torch's iterator only now, and draws a seed for it."""
        self._has_begun = True
        if self.loaded_state is not None:  # the saved pass drew it long ago
            self._undrawn, self.loaded_state = global_changes() | self.source.tracker.generator_states(), None
        return self.while_opening(lambda: next(self.iterator))

    def _before_fetch(self) -> None:
        self.forget_used(self.source.lookahead)
        if self._notes_fetch_states:
            self.fetch_states.append(global_changes() | self.source.tracker.quick_changes())
            self.first_fetch = self.first_fetch or self.fetch_states[-1]  # samplers draw their order only now

    def _after_fetch(self, batch: object) -> None:
        if self.kind != "indexed":
            self.checks.add(batch)
            if self.kind == "stateful" and self._may_run_ahead:
                self._recent.append(batch)
        if self._in_process and self.fetched - self._skipped in (1, 2):
            self.source.tracker.scan()  # for generators that are made on first use
        if self.kind == "indexed" and self.fetched - self._skipped == 2:
            # Those would slow tiny steps down, and a loader that draws nothing needs none.
            draws = self._in_process and self.fetch_states[-1] != global_changes() | self.source.tracker.quick_changes()
            self._notes_fetch_states = self._in_process and (draws or self._may_run_ahead)
            self._only_counts = not self._notes_fetch_states

    def hold(self, batches: Iterable[object]) -> None:
        self.held.extend(batches)
        self._recent = deque(self.held if self.kind == "stateful" else ())

    def forget_used(self, unused: int) -> None:
        """So that we keep no batch alive that Lightning does not."""
        while len(self._recent) > unused + len(self.held):
            self._recent.popleft()

    def continue_from(self, saved: PassState, own_state: object) -> None:
        """The loader's own state has taken it to the saved place, past batches that we have not seen."""
        self.fetched, self.first_fetch = saved["fetched"], saved["first_fetch"]
        self.checks.restart(saved["checks"], self.fetched)
        self.fetch_states.extend(saved["fetch_states"])
        self.loaded_state = own_state

    def undo_failed_fetch(self) -> None:
        """The fetch will be repeated, so what it has drawn must not count."""
        if self.has_failed and self._notes_fetch_states and self.fetch_states:
            self.source.restorer.put_back(self.fetch_states.pop())

    def latest_indices(self) -> object | None:
        return self.checks.indices_of(self.fetched if self.has_failed else self.fetched - len(self.held) - 1)

    def position(self, most_fetches: int) -> PassPosition:
        if (workers := worker_states_of(self.built)) is not None:
            workers.remember(most_fetches)
        fields = {name: vars(self)[name] for name in ("fetched", "served", "is_exhausted", "_notes_fetch_states")}
        return PassPosition(most_fetches, self.fetched, fields | {"fetch_states": self.fetch_states.copy()})

    def can_rewind_to(self, position: PassPosition) -> bool:
        return 0 <= self.fetched - position.fetched <= position.most_fetches

    @contextmanager
    def rewound(self, position: PassPosition) -> Iterator[None]:
        """For ``state`` alone. The loader itself stays where it is."""
        now = dict(vars(self))
        self._is_rewound = self.fetched != position.fetched
        vars(self).update(position.fields)
        try:
            yield
        finally:
            vars(self).update(now)

    def state(self, unused: int, saving: SaveRequest) -> PassState:
        """``unused`` counts the batches that were served but not trained on."""
        ahead = unused + len(self.held)
        if ahead > self.fetched:
            saving.notes.append("the stop fell where one of several loaders started over, so a batch is left out")
            ahead = self.fetched
        fetch_states = list(self.fetch_states) if self._notes_fetch_states else []
        checked = self.fetched - ahead if self.kind == "indexed" else self.fetched
        at_start, workers = self._worker_states(ahead, saving.notes)
        return PassState(
            origin=self._origin,
            first_fetch=self.first_fetch,
            fetch_states=fetch_states[-max(MOST_AHEAD + 1, _MOST_SAVED_GENERATORS // len(fetch_states[-1])) :]
            if fetch_states
            else [],
            fetched=self.fetched,
            ahead=ahead,
            is_exhausted=self.is_exhausted,
            checks=self.checks.up_to(checked),
            workers_at_start=at_start,
            workers=workers,
            own_state=own_state_of(self.loader, saving) if self._has_own_state() else None,
            held=self._dump_ahead(ahead, saving),
        )

    def _has_own_state(self) -> bool:
        """One that describes this pass, and is better than a replay."""
        if self.kind != "stateful" or not loader_iterators.describes(self.loader, self.iterator):
            return False
        return not loader_iterators.is_replayed_by_torchdata(self.iterator)

    def _dump_ahead(self, ahead: int, saving: SaveRequest) -> bytes | None:
        # In the main process, a fetch that failed may have moved the loader's state past its batch.
        if self._is_rewound or (self.has_failed and self._in_process):
            return None
        if not ahead or (not saving.is_ordinary and ahead <= len(self._recent)):
            with suppress(Unstorable):
                return dumps(list(self._recent)[len(self._recent) - ahead :])
        return None

    def _worker_states(self, ahead: int, notes: list[str]) -> tuple[PoolState, PoolState]:
        if self.built is None or not loader_iterators.workers_of(self.built):
            return NEW_POOL, NEW_POOL
        if not getattr(self.loader, "in_order", True):
            notes.append("a loader has in_order=False")
        seeded = PoolState(
            base_seed=loader_iterators.base_seed(self.built), states=None, are_reused=self._workers["are_reused"]
        )
        at_start, now, states = seeded.copy(), seeded.copy(), worker_states_of(self.built)
        try:
            is_unfollowed = self.kind != "replayed" and not self.source.follows_workers
            if states is None and (self._workers["are_reused"] or is_unfollowed):
                raise StateLost
            if states is not None and self.kind != "indexed":
                at_start["states"] = states.at_start()
            if states is not None and self.kind == "indexed":
                now["states"] = states.before(self.fetched - self._skipped - ahead)
            elif states is not None and self.kind == "stateful":
                now["states"] = states.before(loader_iterators.tasks_taken(self.built))
        except StateLost:
            notes.append(WORKERS_LOST)
        return at_start, now
