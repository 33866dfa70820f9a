"""Scans the generators and plain attributes that some objects hold, and knows how they started."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple, cast

from ...base.log import note_swallowed
from .. import generators
from ..changes import Change, Changes, Kind, Path
from . import clocks, stamps
from .baseline import Baseline
from .recording import Limits, Recorder
from .scan import Scan
from .signatures import NUMBERS, Signer, observe
from .walk import Layer, Role, Scope, Slot, child, is_unfinished_iterator, walk

# Besides those that are known to change.
_WATCHED_NUMBERS = 256


class _Watched(NamedTuple):
    """An attribute that is read again without a walk."""

    path: Path
    owner: Callable[[], object]
    initial: object


def global_changes() -> Changes:
    """The process's own generators."""
    return {("", name): Change(Kind.GLOBAL, state) for name, state in generators.global_states().items()}


class ObjectTracker:
    """Between two calls it refers to none of the objects, apart from what ``roots`` does."""

    def __init__(
        self, roots: Callable[[], Mapping[str, object]], scope: Callable[[], Scope], baseline: Baseline | None = None
    ) -> None:
        self._roots, self._scope = roots, scope
        self.baseline = baseline or Baseline()
        self.clocks = clocks.ClockFinder()
        self.iterators: dict[Path, int] = {}
        """The ids of those in the last scan. Their positions cannot be saved."""
        self._work = 0
        self._generators: list[_Watched] = []
        self._numbers: list[_Watched] = []

    def value_at(self, path: Path) -> object:
        return _value_at(self._roots, path)

    # Scanning

    def scan(self) -> Scan:
        return self._scan(self.baseline.layers)

    def _scan(self, known_layers: Mapping[Path, Layer] | None) -> Scan:
        try:
            scope = self._scope()
            found, self._work = walk(self._roots(), scope, known_layers), scope.work
            attributes = {slot.path: observe(slot) for slot in found.attributes}
            self._generators = [self._watched(slot) for slot in found.generators]
            states = self.generator_states()
            states |= {path: Change(Kind.STAMP, stamp) for path, stamp in stamps.find(found.generators)}
            states |= dict.fromkeys(found.unseen[:1], Change(Kind.NOTE, reason="is past the bounds of the search"))
        except Exception as error:
            note_swallowed(error, "scan the run's objects")
            note = Change(Kind.NOTE, reason=f"could not be read ({type(error).__name__})")
            return Scan(states={(name,): note for name in self._roots()})
        numbers = [slot for slot in found.attributes if type(slot.value) in NUMBERS]
        self.clocks.see({slot.path: cast("float", slot.value) for slot in numbers})
        scan = Scan(found, attributes, states, self.clocks.found)
        restored = [slot for slot in found.attributes if slot.role in (Role.OWN, Role.LIBRARY)]
        self.iterators = {slot.path: id(slot.value) for slot in restored if is_unfinished_iterator(slot.value)}
        self._watch_numbers(scan)
        return scan

    def _watch_numbers(self, scan: Scan) -> None:
        self._numbers = []
        for slot in scan.found.attributes:
            if type(slot.value) in NUMBERS and slot.role in (Role.OWN, Role.LIBRARY) and slot.path not in scan.clocks:
                is_wanted = len(self._numbers) < _WATCHED_NUMBERS or slot.value != self.baseline.at(slot.path).signature
                if is_wanted:
                    self._numbers.append(self._watched(slot))

    def _watched(self, slot: Slot) -> _Watched:
        owner: Callable[[], object]
        try:
            owner = weakref.ref(slot.owner)
        except TypeError:
            owner = partial(_value_at, self._roots, slot.path[:-1])
        return _Watched(slot.path, owner, self.baseline.at(slot.path).signature)

    def generator_states(self) -> Changes:
        """Of those in the last scan."""
        states, owner_path, owner = {}, None, None
        for path, find_owner, _ in self._generators:
            if path[:-1] != owner_path:
                owner_path, owner = path[:-1], find_owner()
            if generators.is_generator(generator := child(owner, path[-1])):
                states[path] = Change(Kind.GENERATOR, generators.state_of(generator))
        return states

    def quick_changes(self) -> Changes:
        """Only the generators and the changed numbers among those of the last scan. Cheap enough for each batch."""
        changes = self.generator_states()
        for path, owner, initial in self._numbers:
            value = child(owner(), path[-1])
            is_changed = type(value) in NUMBERS and value != initial
            if is_changed and not clocks.looks_like_time(cast("float", value), self.clocks.last_seen):
                changes[path] = Change(Kind.NUMBER, value)
        return changes

    # The baseline

    def take_baseline(self, *, takes_over: bool = True) -> Scan:
        """``takes_over`` what an earlier tracker of these objects has handed over."""
        scan = self._scan(None)
        self.baseline = Baseline.of(scan, self._work)
        if takes_over:
            self.baseline.take_over(scan)
        self._watch_numbers(scan)
        return scan

    def hand_over(self) -> None:
        """Leaves the baseline to the next tracker of these objects."""
        scan = self.scan()
        self.baseline.hand_over(scan, self._work)

    def changed_paths(self, scan: Scan) -> list[Path]:
        signer = Signer(self._work)
        return [path for path, seen in scan.attributes.items() if self.baseline.has_changed(seen, signer)]

    def changes(self, limits: Limits, scan: Scan | None = None, later: Scan | None = None) -> Changes:
        """With a ``later`` scan, also what a ``state_dict`` saves, where that has changed between the two."""
        scan = scan or self.scan()
        return Recorder(scan, self.baseline, limits, Signer(self._work)).changes(later)


def _value_at(roots: Callable[[], Mapping[str, object]], path: Path) -> object:
    return reduce(child, path, cast("object", dict(roots())))
