"""What ``load_state_dict`` does to a loader and its dataset, for which neither has an undo."""

from collections.abc import Collection
from contextlib import suppress

from ..objects.attribute_values import Observed, copied, signature
from ..objects.tracker import ObjectTracker
from ..objects.walk import MISSING, Path, Slot, assign, own_dictionary


class OwnStates:
    def __init__(self, belongings: ObjectTracker) -> None:
        self._belongings = belongings
        self._before: dict[Path, Observed] = {}
        self._dictionaries: dict[int, tuple[object, dict[str, object]]] = {}
        self._marks: dict[Path, tuple[Observed, object]] = {}

    def _look(self) -> dict[Path, Observed]:
        return {
            path: seen for path, seen in self._belongings.look().attributes.items() if seen.slot.role == "elsewhere"
        }

    def remember(self) -> None:
        self._before = self._look()
        self._dictionaries = {id(each): (each, dict(own_dictionary(each))) for each in self._belongings.found.objects}

    def revert(self) -> None:
        """By owner and not by path, since loading can open a shorter path to an object that it has left alone."""
        known = {(id(seen.slot.owner), path[-1]) for path, seen in self._before.items()}
        owners = {owner for owner, _ in known}
        for path, (slot, _, _) in self._look().items():
            if id(slot.owner) in owners and (id(slot.owner), path[-1]) not in known:
                _put(slot, _default(slot))
        for before in self._before.values():
            is_changed_in_place = signature(before._replace(value=before.slot.value)) != signature(before)
            _put(before.slot, copied(before.value) if is_changed_in_place else before.slot.value)
        self._unmake_generators()

    def _unmake_generators(self) -> None:
        """A trial may have made one on first use, which a replay has to do again."""
        for slot in self._belongings.found.generators:
            _, before = self._dictionaries.get(id(slot.owner), (None, {}))
            if before and before.get(str(slot.path[-1])) is None and slot.path[-1] in own_dictionary(slot.owner):
                own_dictionary(slot.owner).clear()
                own_dictionary(slot.owner).update(before)

    def in_use(self) -> list[Path]:
        """The attributes that a run has set by itself."""
        paths = (path for path, seen in self._look().items() if _is_set(seen.value) and path not in self._marks)
        return list(paths)[:1024]

    def note_marks(self, in_use: Collection[Path]) -> None:
        """What loading has set, and the saved run did not have, is meant for one pass only.

        Loaders keep such a mark until they are exhausted, which Lightning does not wait for, or even for good.
        """
        for path, seen in self._look().items():
            before = self._before[path].value if path in self._before else _default(seen.slot)
            if _is_set(seen.value) and (before is None or before is False) and path not in in_use:
                self._marks[path] = seen, before
        self._before, self._dictionaries = {}, {}

    def clear_marks(self, only_flags: bool = False) -> None:
        for path, (seen, before) in list(self._marks.items()):
            if before is False or not only_flags:
                _put(seen.slot, before)
                del self._marks[path]

    def clear_untouched_marks(self) -> None:
        """Where it is not known which attributes a run sets by itself."""
        now = self._look() if self._marks else {}
        self._marks = {
            path: (seen, before)
            for path, (seen, before) in self._marks.items()
            if path in now and now[path].slot.value is seen.slot.value and signature(now[path]) == signature(seen)
        }
        self.clear_marks()


def _is_set(value: object) -> bool:
    return value is True or isinstance(value, dict | list | tuple)


def _default(slot: Slot) -> object:
    return getattr(type(slot.owner), str(slot.path[-1]), MISSING)


def _put(slot: Slot, value: object) -> None:
    if value is not MISSING:
        with suppress(TypeError):
            assign(slot.owner, slot.path[-1], value)
