"""A light note of the objects that a step or a hook can change.

Copying every object's attributes for every step would cost a millisecond on a large model. So a usual note copies
only the objects that are known to change. A thorough note copies all of them, and learns which those are. If one of
the others turns out to have changed, nobody knows whether that was before or after the note, and it is named as lost.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import Dataset

from ...base.clock import perf_counter
from ...base.log import note_swallowed
from ...base.torch_internals.objects import MODULE_INTERNALS, is_set_before_forward
from ...base.torch_internals.tensors import own_submodules
from ..objects.ownership import is_users
from ..objects.walk import assign, attributes_of, own_dictionary, type_is
from .copies import Copier, UndoLog, matches, put_back
from .global_generators import GeneratorNote, GlobalGenerators
from .module_tensors import ModuleLayout, ModuleNote

_MOST_OWNERS = 20_000
# The user's objects nearest to the roots are copied for every step, whether they have changed yet or not.
_ALWAYS_COPIED = 8
_FIRST_THOROUGH_NOTES = 3
# Later ones take at most this share of the time.
_THOROUGH_SHARE = 0.002
_TENSORS_FOR_A_STEP = 16
_MISSING = object()

Attributes = dict[str, object]


@dataclass(frozen=True)
class NoteScope:
    roots: Callable[[], Mapping[str, object]]
    is_followed: Callable[[type], bool]
    internals: Callable[[object], Collection[str]]
    device: torch.device
    has_weights: bool
    """False for sharded ones, which come and go within a step."""


@dataclass(eq=False)
class _Owner:
    """An object whose attributes are followed."""

    get: Callable[[], object]
    name: str
    skipped: frozenset[str]
    is_changing: bool
    read: Callable[[object], Mapping[str, object]] = attributes_of


@dataclass(slots=True)
class ObjectsNote:
    copies: Mapping[_Owner, Attributes]

    def put_back(self, log: UndoLog) -> Iterator[str]:
        """Yields the names of what it cannot put back."""
        for owner, attributes in self.copies.items():
            for name in _attribute_names(owner, attributes):
                if not _put_attribute_back(owner, name, attributes, log):
                    yield f"{owner.name}.{name}"


@dataclass(slots=True)
class StepNote:
    objects: ObjectsNote
    earlier: ObjectsNote
    """The latest thorough note's."""
    modules: ModuleNote
    generators: GeneratorNote

    def put_back(self, log: UndoLog) -> list[str]:
        """Returns the names of what it cannot put back."""
        lost = [*self.objects.put_back(log), *self.modules.put_back(log), *self._changed_unnoted()]
        self.generators.put_back(log)
        return lost

    def _changed_unnoted(self) -> Iterator[str]:
        for owner, attributes in self.earlier.copies.items():
            if owner in self.objects.copies:
                continue
            for name in _attribute_names(owner, attributes):
                with UndoLog() as trial:
                    is_same = _put_attribute_back(owner, name, attributes, trial) and not trial.has_changes
                if not is_same:
                    yield f"{owner.name}.{name}"


def _attribute_names(owner: _Owner, attributes: Attributes) -> list[str]:
    if (value := owner.get()) is None:
        return []
    return [*attributes, *sorted(attributes_of(value).keys() - attributes.keys() - owner.skipped)]


def _put_attribute_back(owner: _Owner, name: str, attributes: Attributes, log: UndoLog) -> bool:
    value = owner.get()
    try:
        now = attributes_of(value).get(name, _MISSING)
        before = put_back(attributes[name], now, log) if name in attributes else _MISSING
        if before is not now:
            _set(value, name, before)
            log.note(partial(_set, value, name, now))
    except Exception as error:
        note_swallowed(error, f"put {owner.name}.{name} back")
        return False
    return True


def _set(owner: object, name: str, value: object) -> None:
    if value is not _MISSING:
        assign(owner, name, value)
    elif type_is(owner, type):
        delattr(owner, name)
    else:
        del own_dictionary(owner)[name]


class NoteTaker:
    def __init__(self, scope: NoteScope) -> None:
        self._scope = scope
        self._copier = Copier(self._meet)
        self._generators = GlobalGenerators(scope.device)
        self._owners: dict[int, _Owner] = {}
        self._earlier_owners: dict[int, _Owner] = {}
        self._changing: list[_Owner] = []
        self._waiting: deque[_Owner] = deque()
        self._internals: dict[type, frozenset[str]] = {}
        self._parent = ""
        self._thorough = ObjectsNote({})
        self._layout: ModuleLayout | None = None
        self._notes = self._always_copied = 0
        self._thorough_due_at = 0.0

    def take(self) -> StepNote:
        self._notes += 1
        is_due = self._notes <= _FIRST_THOROUGH_NOTES or perf_counter() > self._thorough_due_at
        if is_due or self._layout is None or (modules := self._layout.note()) is None:
            began = perf_counter()
            note = self._take_all(_TENSORS_FOR_A_STEP)
            self._thorough_due_at = began + (perf_counter() - began) / _THOROUGH_SHARE
            return note
        self._copier.begin(_TENSORS_FOR_A_STEP)
        objects = self._copy(self._changing)
        self._changing = list(objects.copies)
        return StepNote(objects, self._thorough, modules, self._generators.note())

    def take_thoroughly(self, batches: int) -> StepNote:
        """For a hook that comes once in so many ``batches``. It may change anything, so the next is thorough too."""
        note = self._take_all(_TENSORS_FOR_A_STEP + 2 * batches)
        self.expect_changes()
        return note

    def expect_changes(self) -> None:
        """Makes the next note a thorough one."""
        self._thorough_due_at = 0.0

    def take_of(self, values: Iterable[object]) -> ObjectsNote:
        """Only of these, which need not be among the roots."""
        self._copier.begin(_TENSORS_FOR_A_STEP)
        return self._copy([self._new_owner(value, type(value).__name__, is_changing=True) for value in values])

    def _take_all(self, most_tensors: int) -> StepNote:
        for owner, attributes in self._thorough.copies.items():
            owner.is_changing = owner.is_changing or not self._is_unchanged(owner, attributes)
        self._earlier_owners, self._owners = self._owners, {}
        self._copier.begin(most_tensors)
        for name, root in self._scope.roots().items():
            self._add(root, name, is_changing=not type_is(root, Dataset))
        self._thorough = self._copy([], enters_all=True)
        self._earlier_owners = {}
        self._changing = [owner for owner in self._thorough.copies if owner.is_changing]
        modules: dict[str, torch.nn.Module] = {}
        for number, owner in enumerate(self._thorough.copies):
            if type_is(value := owner.get(), torch.nn.Module):
                modules[f"{owner.name}#{number}" if owner.name in modules else owner.name] = value
        self._layout = ModuleLayout(modules, has_weights=self._scope.has_weights)
        note = self._layout.note()
        assert note is not None
        return StepNote(self._thorough, self._thorough, note, self._generators.note())

    def _is_unchanged(self, owner: _Owner, attributes: Attributes) -> bool:
        if (value := owner.get()) is None:
            return True
        now = attributes_of(value)
        return now.keys() - owner.skipped == attributes.keys() and all(
            matches(copied, now[name]) for name, copied in attributes.items()
        )

    def _copy(self, owners: list[_Owner], *, enters_all: bool = False) -> ObjectsNote:
        """Also of the objects that it meets for the first time."""
        copies, waiting = {}, self._waiting
        waiting.extend(owners)
        while waiting:
            owner = waiting.popleft()
            if (value := owner.get()) is None:
                continue
            self._parent = owner.name
            copies[owner] = self._copier.of_attributes(owner.read(value), owner.skipped)
            if enters_all:
                self._enter(value, owner)
        return ObjectsNote(copies)

    def _enter(self, value: object, owner: _Owner) -> None:
        if type_is(value, torch.nn.Module):
            for name, part in own_submodules(value).items():
                if part is not None:
                    self._add(part, f"{owner.name}.{name}", is_changing=False)
        kind = type(value)
        if not type_is(value, type) and is_users(kind) and id(kind) not in self._owners:
            self._add(kind, kind.__name__, is_changing=owner.is_changing and bool(attributes_of(kind)))

    def _meet(self, value: object) -> None:
        known = self._owners.get(id(value))
        if (known is None or known.get() is not value) and self._scope.is_followed(type(value)):
            is_between_thorough_notes = not self._earlier_owners and self._notes > 1
            self._add(value, f"{self._parent}'s {type(value).__name__}", is_changing=is_between_thorough_notes)

    def _add(self, value: object, name: str, *, is_changing: bool) -> None:
        if ((known := self._owners.get(id(value))) and known.get() is value) or len(self._owners) >= _MOST_OWNERS:
            return
        owner = self._earlier_owners.get(id(value))
        if owner is None or owner.get() is not value:
            owner = self._new_owner(value, name, is_changing=is_changing)
        self._owners[id(value)] = owner
        self._waiting.append(owner)

    def _new_owner(self, value: object, name: str, *, is_changing: bool) -> _Owner:
        kind, is_module = type(value), type_is(value, torch.nn.Module)
        if (skipped := self._internals.get(kind)) is None:
            skipped = frozenset(self._scope.internals(value)) | (MODULE_INTERNALS if is_module else frozenset())
            self._internals[kind] = skipped
        if is_module and (
            derived := [key for key in vars(value).keys() - skipped if is_set_before_forward(value, key)]
        ):
            skipped = skipped.union(derived)
        if not is_changing and is_users(kind) and not type_is(value, Dataset) and self._always_copied < _ALWAYS_COPIED:
            self._always_copied += 1
            is_changing = True
        # A namespace, or an object with slots, cannot be referred to weakly. It is held until the next thorough note.
        get = weakref.ref(value) if kind.__weakrefoffset__ else lambda: value
        # `vars` is quicker, but would call a `__getattribute__` of the user's.
        has_only_a_dict = attributes_of(value) is own_dictionary(value) and not inspect.isfunction(
            kind.__getattribute__
        )
        return _Owner(get, name, skipped, is_changing, vars if has_only_a_dict else attributes_of)
