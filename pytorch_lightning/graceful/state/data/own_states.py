"""What ``load_state_dict`` does to a loader and its dataset, for which neither has an undo."""

from collections.abc import Collection
from contextlib import suppress

from ..changes import Detail, Path, without_keys
from ..objects.signatures import Observed, copied, digest_of
from ..objects.tracker import ObjectTracker
from ..objects.walk import MISSING, Role, Slot, assign, own_dictionary


class OwnStates:
    def __init__(self, tracker: ObjectTracker) -> None:
        self._tracker = tracker
        self._before: dict[Path, Observed] = {}
        self._dictionaries: dict[int, tuple[object, dict[str, object]]] = {}
        self._traces: dict[Path, tuple[Observed, object]] = {}

    def _attributes(self) -> dict[Path, Observed]:
        """Those that a ``state_dict`` is about, with copies of their values."""
        attributes = self._tracker.scan().attributes.items()
        return {
            path: seen._replace(value=copied(seen.value))
            for path, seen in attributes
            if seen.slot.role is Role.ELSEWHERE
        }

    def remember(self) -> None:
        """Before loading. It holds on to the loader's objects until ``forget``."""
        self._before = self._attributes()
        self._dictionaries = {
            id(each): (each, dict(own_dictionary(each))) for each in self._tracker.scan().found.objects
        }

    def forget(self) -> None:
        self._before, self._dictionaries = {}, {}

    def revert(self) -> None:
        """By owner and not by path, since loading can open a shorter path to an object that it has left alone."""
        known = {(id(seen.slot.owner), path[-1]) for path, seen in self._before.items()}
        owners = {owner for owner, _ in known}
        for path, (slot, _, _) in self._attributes().items():
            if id(slot.owner) in owners and (id(slot.owner), path[-1]) not in known:
                _put(slot, _default(slot))
        for before in self._before.values():
            is_changed_in_place = not _is_same(before.slot.value, before.value)
            _put(before.slot, copied(before.value) if is_changed_in_place else before.slot.value)
        self._unmake_generators()

    def _unmake_generators(self) -> None:
        """A trial may have made one on first use, which a replay has to do again."""
        for slot in self._tracker.scan().found.generators:
            _, before = self._dictionaries.get(id(slot.owner), (None, {}))
            if before and before.get(str(slot.path[-1])) is None and slot.path[-1] in own_dictionary(slot.owner):
                own_dictionary(slot.owner).clear()
                own_dictionary(slot.owner).update(before)

    def in_use(self) -> list[Path]:
        """The attributes that a run has set by itself."""
        paths = (path for path, seen in self._attributes().items() if _is_set(seen.value) and path not in self._traces)
        return list(paths)[:1024]

    def note_traces(self, in_use: Collection[Path]) -> None:
        """What loading has set, and the saved run did not have, is meant for one pass only.

        Loaders keep such a trace until they are exhausted, which Lightning does not wait for, or even for good.
        """
        used = set(map(without_keys, in_use))
        for path, seen in self._attributes().items():
            before = self._before[path].value if path in self._before else _default(seen.slot)
            if _is_set(seen.value) and (before is None or before is False) and without_keys(path) not in used:
                self._traces[path] = seen, before
        self.forget()

    def clear_traces(self, only_flags: bool = False) -> None:
        for path, (seen, before) in list(self._traces.items()):
            if before is False or not only_flags:
                _put(seen.slot, before)
                del self._traces[path]

    def clear_untouched_traces(self) -> None:
        """Where it is not known which attributes a run sets by itself."""
        now = self._attributes() if self._traces else {}
        self._traces = {
            path: (seen, before)
            for path, (seen, before) in self._traces.items()
            if path in now and now[path].slot.value is seen.slot.value and _is_same(now[path].value, seen.value)
        }
        self.clear_traces()


def _is_same(one: object, other: object) -> bool:
    return digest_of(one, Detail.DATA) == digest_of(other, Detail.DATA)


def _is_set(value: object) -> bool:
    return value is True or isinstance(value, dict | list | tuple)


def _default(slot: Slot) -> object:
    return getattr(type(slot.owner), str(slot.path[-1]), MISSING)


def _put(slot: Slot, value: object) -> None:
    if value is not MISSING:
        with suppress(TypeError):
            assign(slot.owner, slot.path[-1], value)
