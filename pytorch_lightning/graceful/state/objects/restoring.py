"""Puts saved changes back into a run's objects, and names what cannot be put back."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import cast

import torch

from ...base.log import note_swallowed
from .. import generators
from ..changes import VALUE_KINDS, Change, Changes, HashedKey, Kept, Kind, Path, hashed
from ..values import DeviceMove, loads
from . import aliases, stamps
from .in_place import item_bound, kept_parts, merged, mutable_parts, with_part
from .signatures import Signer, copied, matches
from .tracker import ObjectTracker
from .walk import MISSING, Role, assign, child, name_of, type_is

_OBJECTS = (Kind.OBJECT, Kind.LIBRARY_OBJECT)


class Restorer:
    def __init__(self, tracker: ObjectTracker) -> None:
        self._tracker, self._value_at = tracker, tracker.value_at
        self._move: DeviceMove | None = None
        self._watched: Changes = {}
        self._reached_by_gradients: dict[Path, bool] = {}
        """Each with whether that is yet to be told."""

    def follow_module(self, move: DeviceMove) -> None:
        """For a module that is on another kind of device than it was."""
        self._move = move

    def resolved(self, path: Path) -> Path:
        """With the keys whose digests it has, as far as today's dicts have them."""
        if HashedKey not in map(type, path):
            return path
        found: Path = ()
        for key in path:
            if type(key) is HashedKey and type_is(owner := self._value_at(found), dict):
                key = next((each for each in dict.keys(owner) if type(each) is str and hashed(each) == key), key)
            found = (*found, key)
        return found

    def restore(self, changes: Changes, notes: list[str]) -> set[Path]:
        """What is not among the changes goes back to the baseline. Returns the attributes that were lost."""
        changes = dict(self._with_rewinds(changes))
        lost = self._lost(changes, notes)
        left_alone = {path[:-1] for path in lost}
        if not any(change.kind is Kind.PARTIAL for change in changes.values()):
            self._reset_others(changes, left_alone)
        self._apply({path: each for path, each in changes.items() if self._may_restore(path, left_alone)}, notes)
        self._tracker.clocks.skip_next_changes()
        self._tracker.scan()
        self._watched = {path: change for path, change in changes.items() if self._is_to_watch(path, change)}
        # A hook may have set it again, or it may be restored under another name.
        unsaved = ((path, change) for path, change in changes.items() if change.kind is Kind.UNSAVED)
        notes += [f"{name_of(path)} {change.reason}" for path, change in unsaved if self._differs(path, change)]
        return lost

    def put_back(self, changes: Changes) -> None:
        """For a passing state, such as the generators before one fetch."""
        self._apply({self.resolved(path): change for path, change in changes.items()}, [])

    def _differs(self, path: Path, change: Change) -> bool:
        return not matches(self._value_at(path), change.signature)

    def _with_rewinds(self, changes: Changes) -> Iterator[tuple[Path, Change]]:
        """An attribute is taken back only where loading has shown that its owner's ``state_dict`` has it."""
        for path, change in changes.items():
            path = self.resolved(path)
            if change.kind is not Kind.REWIND:
                yield path, change
            elif isinstance(change.state, Change) and not self._differs(path, change):
                yield path, change.state

    def _lost(self, changes: Changes, notes: list[str]) -> set[Path]:
        """Half of an object's state may not fit the other half, as with a count of rows and the file that has them."""
        lost, with_state = set(), {path[:-1] for path, change in changes.items() if change.kind in VALUE_KINDS}
        for path, change in changes.items():
            if change.kind is Kind.GENERATOR and self._is_set_to_other_than_generator(path):
                with_state.add(path[:-1])
        for path, change in changes.items():
            if change.kind is Kind.NOTE:
                notes.append(f"{name_of(path).removesuffix('.…')} {change.reason}")
            elif change.kind is Kind.LOST or (change.kind in _OBJECTS and path[:-1] in with_state):  # noqa: SIM102
                if self._differs(path, change):
                    notes.append(f"{name_of(path)} {change.reason or 'is an object that training made'}")
                    lost.add(path)
        return lost

    def _is_set_to_other_than_generator(self, path: Path) -> bool:
        value = self._value_at(path)
        return value is not MISSING and not generators.is_generator(value)

    def _may_restore(self, path: Path, left_alone: set[Path]) -> bool:
        return path[:-1] not in left_alone or generators.is_generator(self._value_at(path))

    def _reset_others(self, changes: Changes, left_alone: set[Path]) -> None:
        """Takes back what hooks have changed in this life, and the saved run had as it started."""
        baseline, signer = self._tracker.baseline, Signer(0)
        for path, seen in self._tracker.scan().attributes.items():
            initial = baseline.at(path)
            is_unchanged = path not in changes or changes[path].kind is Kind.UNCHANGED
            is_ours = seen.slot.role is not Role.ELSEWHERE and path[:-1] not in left_alone
            if is_unchanged and is_ours and initial.small_value is not MISSING and baseline.has_changed(seen, signer):
                kept = kept_parts(mutable_parts(seen.slot.value, item_bound(seen.slot)), initial.addresses)
                with suppress(TypeError):  # an item of a tuple
                    self._put(path, copied(initial.small_value), kept)

    # Putting values in their places

    def _apply(self, changes: Changes, notes: list[str]) -> None:
        generators.set_global_states({str(path[1]): c.state for path, c in changes.items() if c.kind is Kind.GLOBAL})
        for path, change in sorted(changes.items(), key=_order_of_restoring):
            try:
                if change.kind is Kind.GENERATOR:
                    self._put_generator(path, *cast("generators.GeneratorState", change.state))
                elif change.kind is Kind.STAMP:
                    stamp = stamps.Stamp._make(cast("tuple[object, ...]", change.state))
                    stamps.renew(self._value_at(path[:-1]), stamp)
                elif change.kind is Kind.NUMBER:
                    self._put(path, change.state, {})
                elif change.kind in VALUE_KINDS:
                    self._put(path, self._loaded(path, cast("bytes", change.state)), change.kept or {})
                elif change.kind is Kind.ALIASES:
                    for alias in map(aliases.Alias._make, cast("list[tuple[object, ...]]", change.state)):
                        path = alias.attribute  # for the note
                        if path in changes:
                            self._put_alias(alias)
            except Exception as error:
                note_swallowed(error, f"restore {name_of(path)}")
                is_gone = any(self._value_at(path[:-1]) is nothing for nothing in (MISSING, None))
                notes.append(f"{name_of(path)} {'is not there' if is_gone else f'could not be restored ({error})'}")

    def _loaded(self, path: Path, data: bytes) -> object:
        def on_gradient() -> None:
            self._reached_by_gradients.setdefault(path, True)

        move, current = self._move, self._value_at(path)
        if move is not None and type_is(current, torch.Tensor):  # Lightning or the script has put it where it belongs
            move = DeviceMove(source=None, target=current.device)
        return loads(data, on_gradient, move)

    def _put_generator(self, path: Path, kind: str, state: object) -> None:
        if generators.kind_of(self._value_at(path)) != kind:
            self._put(path, generators.make(kind), {})
        generators.set_state(self._value_at(path), state)

    def _put(self, path: Path, value: object, kept: Kept) -> None:
        current = self._value_at(path)
        value = merged(current, value, {(): False, **kept} if type_is(current, torch.nn.Parameter) else kept)
        if value is not current:
            assign(self._value_at(path[:-1]), path[-1], value)

    def _put_alias(self, alias: aliases.Alias) -> None:
        current = self._value_at(alias.attribute)
        if type_is(current, torch.nn.Parameter):
            return
        part = aliases.in_place_of(reduce(child, alias.keys, current), self._value_at(alias.origin), alias.window)
        if part is not MISSING:
            self._put(alias.attribute, with_part(current, alias.keys, part), {})

    # What shows only once training has gone on

    def _is_to_watch(self, path: Path, change: Change) -> bool:
        if change.kind is Kind.UNCHANGED:
            return self._value_at(path) is not MISSING and self._differs(path, change)
        if change.kind in (Kind.OBJECT, Kind.FLAG):
            return self._differs(path, change)
        return change.kind is Kind.MAYBE_CLOCK

    def late_notes(self) -> Iterator[str]:
        """After the first step: what was left alone, and has not come back by itself."""
        watched, self._watched = self._watched, {}
        clocks = self._tracker.scan().clocks if watched else {}
        for path, change in watched.items():
            path = self.resolved(path)
            if change.kind is Kind.MAYBE_CLOCK:
                if path not in clocks:
                    yield f"{name_of(path)} looked like a time, and was left as the script sets it"
            elif change.kind is Kind.UNCHANGED:
                if self._is_to_watch(path, change):
                    yield f"{name_of(path)} is not what the script had made it before"
            elif self._differs(path, change):
                yield f"{name_of(path)} was changed by training, and is not what it was"

    def gradient_notes(self) -> Iterator[str]:
        for path in [path for path, is_news in self._reached_by_gradients.items() if is_news]:
            self._reached_by_gradients[path] = False
            yield f"a gradient should have flowed through {name_of(path)} to a step before the save"


def _order_of_restoring(item: tuple[Path, Change]) -> tuple[bool, int, bool]:
    path, change = item
    return change.kind is Kind.ALIASES, len(path), change.kind is Kind.STAMP
