"""Follows a loader from pass to pass, by standing in for it inside Lightning's CombinedLoader."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import suppress
from typing import TypedDict, cast

from ...base.torch_internals import loader_iterators
from ...base.torch_internals.loader_iterators import LoaderIterator
from ..changes import Changes, Leaf, Path, without_keys
from ..comparison import ScriptComparison
from ..component import SaveRequest
from ..objects.recording import DATA_LIMITS
from ..objects.restoring import Restorer
from ..objects.tracker import ObjectTracker
from ..objects.walk import Scope, name_of
from ..values import loads
from . import contents
from .own_states import OwnStates
from .passes import (
    NEW_POOL,
    WORKERS_LOST,
    LoaderKind,
    OwnState,
    Pass,
    PassState,
    PoolState,
    Source,
    Stateful,
    kind_of,
    own_state_of,
)
from .reopening import Reopening
from .worker_states import StateLost, worker_states_of

Shape = dict[str, int | str | None]
"""What must stay the same for an exact resume. None is unknown."""


class LoaderState(TypedDict):
    shape: Shape
    contents: dict[Path, Leaf]
    """How the script had started the data."""
    generator_starts: dict[Path, int] | None
    """None in older formats."""
    sampled: list[str]
    """The attributes that were too many to be read whole."""
    changes: Changes
    in_use: list[Path]
    # Within a pass
    current: PassState | None
    served: int
    # Between two
    workers: PoolState
    own_state: OwnState


class FollowedLoader:
    def __init__(
        self, loader: Iterable[object], kind: LoaderKind, scope: Callable[[], Scope], *, follows_workers: bool
    ) -> None:
        self.loader, self.tracker = loader, ObjectTracker(lambda: {"data": loader}, scope)
        self.restorer = Restorer(self.tracker)
        self._describing = contents.describing_paths(self.tracker.take_baseline())
        self.source = Source(
            loader=loader,
            kind=kind,
            tracker=self.tracker,
            restorer=self.restorer,
            own_states=OwnStates(self.tracker),
            scope=scope,
            follows_workers=follows_workers,
        )
        self.begins_elsewhere = False
        """Whether the restored pass has begun with another batch than the saved one, and has skipped nothing."""
        self._is_read_by_hooks = False
        self.is_dormant = False
        self.length: int | None = None
        self.has_loaded_own_state = False
        # Weak, so that workers end exactly when they would without us.
        self._pass: Callable[[], Pass | None] = lambda: None
        self._passes = self._served_before = 0
        self._restored: Pass | None = None
        self._workers_to_revive = NEW_POOL
        self._iterators: dict[Path, int] = {}
        self._lasting_iterators: list[Path] = []

    def __reduce__(self) -> tuple[object, ...]:
        return _itself, (self.loader,)

    def __len__(self) -> int:
        """We only listen to Lightning's calls: a sampler's ``__len__`` may shuffle."""
        self.length = len(cast("Sized", self.loader))
        return self.length

    def __iter__(self) -> Iterator[object]:
        if self.is_dormant:
            return iter(())
        if self._restored is not None:
            opened, self._restored = self._restored, None
            return opened
        if self._passes:
            self.source.own_states.clear_traces()
        ending, opened = self._pass(), Pass(self.source, self._workers_to_revive)
        self._lasting_iterators, self._iterators = self._same_iterators(), self.tracker.iterators
        self._passes += 1
        opened.open()
        self._workers_to_revive = NEW_POOL
        self._served_before += 0 if ending is None else ending.served
        self._pass = weakref.ref(opened)
        return opened

    def begin_epoch(self) -> None:
        if self._restored is None:
            self._pass, self._served_before = lambda: None, 0

    def note_reset(self, iterator: LoaderIterator) -> None:
        if self.source.opening is not None or loader_iterators.persistent_iterator(self.loader) is not iterator:
            return
        self._is_read_by_hooks = True
        if (current := self._pass()) is not None and current.built is iterator:
            current.begin()

    def current_pass(self) -> Pass | None:
        return self._pass()

    def _same_iterators(self) -> list[Path]:
        return [path for path, identity in self.tracker.iterators.items() if self._iterators.get(path) == identity]

    # Saving

    def shape(self, may_ask: bool) -> Shape:
        loader, dataset_length = self.loader, None
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        with suppress(TypeError, NotImplementedError, AttributeError):
            dataset_length = len(loader.dataset) if may_ask else None  # type: ignore[attr-defined]
        return {
            "kind of loader": kind_of(loader),
            "batch size": batch_size if type(batch_size) is int else None,
            "dataset length": dataset_length,
            "number of batches": self.length,
            "number of workers": loader_iterators.worker_count(loader),
            "persistent_workers": loader_iterators.has_persistent_workers(loader),
        }

    def _state(self, changes: Changes, lasting: list[Path], saving: SaveRequest) -> LoaderState:
        saving.notes += [
            f"{name_of(without_keys(path))} is an iterator that goes on from epoch to epoch" for path in lasting
        ]
        if self._is_read_by_hooks:
            saving.notes.append("a hook takes batches from a loader with persistent workers, which starts them over")
        if getattr(self.loader, "persistent_workers", False) and not loader_iterators.worker_count(self.loader):
            saving.notes.append(f"{type(self.loader).__name__} runs persistent workers in a way of its own")
        return LoaderState(
            contents={},
            generator_starts=self.tracker.baseline.generator_starts(),
            sampled=self.tracker.baseline.sampled_names(),
            changes=changes,
            in_use=self.source.own_states.in_use() if self.source.kind == "stateful" else [],
            shape=self.shape(may_ask=saving.is_ending and not saving.is_ordinary),
            current=None,
            served=0,
            workers=NEW_POOL,
            own_state=None,
        )

    def state_within_pass(self, used: int, saving: SaveRequest) -> LoaderState:
        """``used`` counts the batches of this epoch that were trained on."""
        current = self._pass()
        assert current is not None
        unused = max(0, self._served_before + current.served - used)
        if self.source.kind == "stateful" and current.is_exhausted and not (unused or current.held):
            state = self.freeze_between_passes()(saving)  # its own state is that of the next pass by now
        else:
            state = self._state(self.tracker.changes(DATA_LIMITS), self._lasting_iterators, saving)
            state["current"] = current.state(unused, saving)
        state["served"] = self._served_before + current.served - unused
        return self._with_contents(state)

    def _with_contents(self, state: LoaderState) -> LoaderState:
        changes, pools = [state["changes"]], [state["workers"]]
        if (current := state["current"]) is not None:
            changes.append(current["origin"])
            pools += [current["workers"], current["workers_at_start"]]
        changes += [each for pool in pools for each in pool["states"] or () if each]
        state["contents"] = contents.contents_of(self.tracker.baseline, self._describing, changes)
        return state

    def freeze_between_passes(self) -> Callable[[SaveRequest], LoaderState]:
        changes, passes, to_revive = self.tracker.changes(DATA_LIMITS), self._passes, self._workers_to_revive
        lasting = self._same_iterators()
        running = loader_iterators.persistent_iterator(self.loader)
        seed, workers = None if running is None else loader_iterators.base_seed(running), worker_states_of(running)
        is_running, worker_passes = running is not None, 0 if workers is None else workers.passes
        del running  # which this closure must not keep alive

        def finish(saving: SaveRequest) -> LoaderState:
            state = self._state(changes, lasting, saving)
            state["workers"] = to_revive
            if is_running:
                state["workers"] = PoolState(base_seed=seed, states=None, are_reused=True)
                try:
                    if workers is None:
                        raise StateLost
                    state["workers"]["states"] = workers.after_pass(worker_passes, saving.timeout)
                except StateLost:
                    saving.notes.append(WORKERS_LOST)
            if self.source.kind == "stateful":
                state["own_state"] = own_state_of(self.loader, saving) if passes == self._passes else None
                if state["own_state"] is None and self._has_state_between_passes():
                    saving.notes.append(self._unknown_state)
            return self._with_contents(state)

        return finish

    @property
    def _unknown_state(self) -> str:
        return f"the state of {type(self.loader).__name__} between two epochs is not known"

    def _has_state_between_passes(self) -> bool:
        # torchdata's state describes a pass. Only the dataset's part of it means anything for the next one.
        is_torchdata = loader_iterators.is_torchdata(self.loader)
        return kind_of(vars(self.loader)["dataset"] if is_torchdata else self.loader) == "stateful"

    # Restoring

    def restore(
        self, saved: LoaderState, in_file: object, notes: list[str], watch: Callable[[range], Iterable[int]]
    ) -> None:
        """Prepare the next ``iter``. ``in_file`` is the loader's state in Lightning's part of the checkpoint."""
        current, self._passes = saved["current"], 0
        stored = saved["own_state"] if current is None else current["own_state"]
        own_state = loads(stored) if isinstance(stored, bytes) else in_file if stored == "in the file" else None
        if stored == "withheld" and current is None and self._has_state_between_passes():
            notes.append(self._unknown_state)
        if own_state is not None:
            self.source.own_states.remember()
        if current is not None:
            reopening = Reopening(self.source, current, notes, watch)
            self._restored, self._served_before = reopening.reopen(own_state), saved["served"]
            self._pass, self._passes = weakref.ref(self._restored), 1
            self.has_loaded_own_state = reopening.has_loaded_own_state
            self.begins_elsewhere = reopening.begins_elsewhere
        else:
            self._restore_between_passes(saved, own_state)
            if saved["served"]:  # it has run out before the epoch's other loaders
                self._restored, self._served_before = Pass(self.source), saved["served"]
                self._pass = weakref.ref(self._restored)
                self._restored.is_exhausted = True
        if self.has_loaded_own_state:
            self.source.own_states.note_traces(saved["in_use"])
            if current is None:
                # A loader may still need a state that it has put aside, but not a flag that it is within a pass.
                self.source.own_states.clear_traces(only_flags=not loader_iterators.is_torchdata(self.loader))
        self.source.own_states.forget()

    def _restore_between_passes(self, saved: LoaderState, own_state: object) -> None:
        loader_iterators.drop_iterator(self.loader)
        self.restorer.restore(saved["changes"], [])
        self._workers_to_revive = saved["workers"]
        if own_state is None:
            return
        if not self._has_state_between_passes():
            loader_iterators.hold_place(self.loader, own_state)
            return
        cast("Stateful", self.loader).load_state_dict(own_state)
        self.has_loaded_own_state = True
        if loader_iterators.is_torchdata(self.loader):
            Pass(self.source, saved["workers"]).while_opening(lambda: loader_iterators.build_iterator(self.loader))
            self._workers_to_revive = NEW_POOL

    def late_notes(self) -> Iterator[str]:
        yield from self.restorer.late_notes()
        current = self._pass()
        iterator = loader_iterators.persistent_iterator(self.loader) if current is None else current.built
        if (workers := worker_states_of(iterator)) is not None:
            yield from workers.notes
            workers.notes.clear()

    def differences(self, saved: LoaderState) -> dict[str, str]:
        before, now = saved["shape"], self.shape(may_ask=saved["shape"]["dataset length"] is not None)
        if before["number of batches"] is not None and self.length is None:
            with suppress(TypeError, NotImplementedError):
                now["number of batches"] = len(self)
        changed = (name for name in now if before[name] not in (None, now[name]))
        return {name: f"a loader's {name} was {before[name]} and is now {now[name]}" for name in changed}

    def compare_contents(
        self, saved: LoaderState, script: ScriptComparison, amounts_used: Collection[int]
    ) -> contents.Differences:
        return contents.compare(self.tracker, self.restorer, saved["contents"], saved["changes"], script, amounts_used)


def _itself(loader: object) -> object:
    return loader
