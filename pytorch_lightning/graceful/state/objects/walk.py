"""One bounded walk over what the objects of a run refer to. It reads attributes, and calls none of their code."""

import gc
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import chain, islice, takewhile
from queue import Queue
from types import FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...base.torch_internals.objects import (
    LOADER_INTERNALS,
    MODULE_INTERNALS,
    is_torch_machinery,
    layer_settings,
    module_entries,
)
from ..changes import DictKey, HashedKey, Key, Path
from ..generators import is_generator
from ..values import CONTAINERS, SCALARS
from .ownership import by_type, is_users, package_of

MAX_DEPTH = 10
MAX_PARTS = 256
MAX_GENERATORS = 128
_NEAREST_GENERATORS = 8
_PROBED_PARTS = 4
_CLASS, _NATIVE = "__class__", "__native__"


class _Missing(Enum):
    """An enum, since it has to be itself in a spawned worker too."""

    MISSING = 0


MISSING: object = _Missing.MISSING

T = TypeVar("T")
_MOST_PLAIN_ITEMS = 2000
# What they draw or show is output, on which no training depends.
_OUTPUT_PACKAGES = frozenset(("matplotlib", "mpl_toolkits", "seaborn", "plotly", "bokeh", "tqdm", "IPython"))


class Role(Enum):
    """Whose attributes these are."""

    OWN = "the user's"
    LIBRARY = "a library's, which are restored too"
    ELSEWHERE = "saved by a state_dict"
    HELPER = "a library's or a closure's, which are only compared"
    FOREIGN = "machinery, of which only the generators matter"
    SKIPPED = "not walked"


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Where a walk goes, and what it may cost."""

    max_objects: int
    work: int
    """The budget for reading values, in units of about a microsecond."""
    role_of: Callable[[object], Role | None]
    """Decides for the objects that the caller knows."""
    internals: Callable[[object], Collection[str]] = lambda _: ()
    has_weights: Callable[[object], bool] = lambda _: True
    """Whether the checkpoint has the weights of this module, or this parameter. It lacks those of a callback's copy."""
    is_data: bool = False
    is_in_worker: bool = False
    """Then what is shared with the main process, or is on an accelerator, is left to the main process."""


class Slot(NamedTuple):
    path: Path
    owner: object
    value: object
    role: Role
    is_data: bool


class Layer(NamedTuple):
    """One of torch's modules that holds only weights and settings. Most modules are, so they are compared whole."""

    kind: type
    settings: dict[str, object]


@dataclass
class Found:
    objects: list[object] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    """One for each of the objects."""
    generators: list[Slot] = field(default_factory=list)
    attributes: list[Slot] = field(default_factory=list)
    layers: dict[Path, Layer] = field(default_factory=dict)
    """Those that were not entered."""
    probed: list[Path] = field(default_factory=list)
    """Containers with too many parts, of which only the first few were read."""
    unseen: list[Path] = field(default_factory=list)


def walk(roots: Mapping[str, object], scope: Scope, known_layers: Mapping[Path, Layer] | None) -> Found:
    """A layer is entered only if it differs from the known one, and never if none are known yet."""
    return _Walk(scope, known_layers).run(roots)


class _Walk:
    def __init__(self, scope: Scope, known_layers: Mapping[Path, Layer] | None) -> None:
        self._scope, self._known_layers, self._found = scope, known_layers, Found()
        self._queue: deque[tuple[Slot, int]] = deque()
        self._seen: set[int] = set()
        self._classes: set[type] = set()
        # A helper object from the same package as the model or the dataset is a part of it.
        self._packages: dict[str, Role] = {}
        self._objects_left, self._items_left = scope.max_objects, _MOST_PLAIN_ITEMS

    def run(self, roots: Mapping[str, object]) -> Found:
        found, scope = self._found, self._scope
        self._queue += ((Slot((name,), roots, root, Role.OWN, scope.is_data), 0) for name, root in roots.items())
        while self._queue:
            slot, depth = self._queue.popleft()
            if id(slot.value) in self._seen:
                continue
            role = scope.role_of(slot.value) or _role(slot, self._packages)
            if role is Role.SKIPPED:
                continue
            if depth <= MAX_DEPTH and self._objects_left > 0:
                self._enter(slot, role, depth)
            elif role in (Role.OWN, Role.LIBRARY) and type(slot.value) not in CONTAINERS:  # noqa: SIM102
                if role is Role.OWN or self._objects_left <= 0:
                    found.unseen.append(slot.path)
        if len(found.generators) > MAX_GENERATORS:  # no resume is exact then, so reading most of them is of no use
            found.unseen.append(found.generators[_NEAREST_GENERATORS].path)
            del found.generators[_NEAREST_GENERATORS:]
        return found

    def _note(self, path: Path, owner: object) -> None:
        self._seen.add(id(owner))
        self._found.objects.append(owner)
        self._found.paths.append(path)

    def _enter(self, parent: Slot, role: Role, depth: int) -> None:
        owner, kind, scope = parent.value, type(parent.value), self._scope
        self._note(parent.path, owner)
        self._objects_left -= 1
        if role is Role.OWN and kind not in self._classes and is_users(kind):
            self._classes.add(kind)
            self._queue.append((Slot((*parent.path, _CLASS), owner, kind, role, parent.is_data), depth))
        is_data, is_restored = parent.is_data or _is_data(kind), role in (Role.OWN, Role.LIBRARY)
        if is_restored and (len(parent.path) == 1 or (_is_data(kind) and not issubclass(kind, DataLoader))):
            self._packages.setdefault(package_of(kind), role)
        internals = scope.internals(owner)
        is_apart = is_restored and issubclass(kind, torch.nn.Module) and not scope.has_weights(owner)
        entries = _entries(owner, parent.path, self._found, is_apart)
        if role is Role.HELPER and not issubclass(kind, _HOLDERS):
            entries = chain(entries, _native_entries(owner))
        for key, value, is_saved in entries:
            if key in internals:
                continue
            path = (*parent.path, key)
            if type(value) in SCALARS:
                if role is not Role.FOREIGN:
                    self._found.attributes.append(
                        Slot(path, owner, value, Role.ELSEWHERE if is_saved else role, is_data)
                    )
            elif not (is_restored and _may_be_layer(type(value)) and self._passes_as_layer(path, value)):
                self._visit(Slot(path, owner, value, Role.ELSEWHERE if is_saved else role, is_data), depth)

    def _passes_as_layer(self, path: Path, module: object) -> bool:
        if id(module) in self._seen or not self._scope.has_weights(module):
            return False
        known = None if self._known_layers is None else self._known_layers.get(path)
        if (settings := layer_settings(module, None if known is None else known.settings)) is None:
            return False
        layer = known if known and known.settings is settings and known.kind is type(module) else None
        layer = layer or Layer(type(module), settings)
        if self._known_layers is not None and known != layer:
            return False
        self._found.layers[path] = layer
        self._note(path, module)
        return True

    def _visit(self, slot: Slot, depth: int) -> None:
        value = slot.value
        if (self._scope.is_in_worker and _is_main_processes(value)) or _is_output(value) or _is_own_method(slot):
            return
        if is_generator(value):
            if id(value) not in self._seen:
                self._found.generators.append(slot)
            self._seen.add(id(value))
            return
        if type_is(value, torch.nn.Parameter):
            if slot.role not in (Role.OWN, Role.LIBRARY) or id(value) in self._seen or self._scope.has_weights(value):
                return
            self._seen.add(id(value))
        if slot.role is not Role.FOREIGN:
            self._found.attributes.append(slot)
        if self._is_worth_entering(value):
            self._queue.append((slot, depth + (not issubclass(type(value), torch.nn.Module))))

    def _is_worth_entering(self, value: object) -> bool:
        if type(value) not in CONTAINERS:
            return _has_parts(type(value))
        length = len(cast("Collection[object]", value))
        is_thorough = length <= min(MAX_PARTS, max(self._items_left, 16))
        self._items_left -= length if is_thorough else 0
        return not _is_plain(value, MAX_PARTS if is_thorough else _PROBED_PARTS)


def _role(slot: Slot, packages: Mapping[str, Role]) -> Role:
    kind = type(slot.value)
    is_foreign = slot.role in (Role.FOREIGN, Role.ELSEWHERE) or package_of(kind) == "torch"
    unsaved = Role.FOREIGN if is_foreign else Role.HELPER
    if _is_torch_machinery(kind):
        return Role.FOREIGN
    if issubclass(kind, (FunctionType, MethodType, partial)):
        return unsaved
    is_part_of_a_state = slot.role is Role.ELSEWHERE and not issubclass(type(slot.owner), DataLoader)
    if is_part_of_a_state or issubclass(kind, (type, *_HOLDERS)):
        return slot.role
    if is_users(kind):
        return Role.OWN
    if package_of(kind) != "torch" and package_of(kind) in packages:
        return packages[package_of(kind)]
    if issubclass(kind, (torch.nn.Module, DataLoader)):
        return Role.LIBRARY
    is_stateful = hasattr(kind, "load_state_dict")
    if _is_data(kind):  # a library's own state describes a pass, which we rebuild in other ways
        return Role.FOREIGN if is_stateful else Role.LIBRARY
    return Role.LIBRARY if is_stateful else unsaved


@by_type
def _is_data(kind: type) -> bool:
    return issubclass(kind, Dataset | Sampler | DataLoader)


@by_type
def _may_be_layer(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) and kind.__module__.startswith("torch.nn.modules.")


def _is_main_processes(value: object) -> bool:
    if type_is(value, torch.Generator):
        return value.device.type != "cpu"
    if type_is(value, torch.Tensor):
        return not value.is_cpu or (value.layout == torch.strided and bool(value.is_shared()))
    return False


def _is_output(value: object) -> bool:
    """A figure or a progress bar, or a container that begins with one."""
    if type(value) in (list, tuple, dict) and isinstance(value, list | tuple | dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    elif type(value) is np.ndarray and value.dtype.hasobject and value.size:
        value = value.flat[0]
    return package_of(type(value)) in _OUTPUT_PACKAGES


def _is_own_method(slot: Slot) -> bool:
    """As one is that was replaced for a while and then put back."""
    if type(slot.value) is not MethodType or slot.value.__self__ is not slot.owner:
        return False
    return any(vars(base).get(str(slot.path[-1])) is slot.value.__func__ for base in type(slot.owner).__mro__)


_is_torch_machinery = by_type(is_torch_machinery)
_HOLDERS = (dict, list, tuple, deque, UserDict, UserList, SimpleNamespace, Namespace, FunctionType, MethodType, partial)


@by_type
def _has_parts(kind: type) -> bool:
    if issubclass(kind, (*SCALARS, torch.Tensor, np.ndarray, np.generic, type, ModuleType, Enum)):
        return False
    is_standard = kind.__module__ != "__main__" and package_of(kind) in sys.stdlib_module_names
    return issubclass(kind, (*_HOLDERS, Queue)) or not is_standard


def is_plain(value: object) -> bool:
    """Whether it holds only numbers, text and arrays, as far as its first items show."""
    is_short = type(value) in CONTAINERS and isinstance(value, Collection) and len(value) <= MAX_PARTS
    return _is_plain(value, MAX_PARTS if is_short else _PROBED_PARTS)


def begins_plain(value: object) -> bool:
    return _is_plain(value, _PROBED_PARTS)


def _is_plain(value: object, count: int, depth: int = 4) -> bool:
    kind = type(value)
    if kind not in CONTAINERS:
        return kind in SCALARS or kind is torch.Tensor or issubclass(kind, (np.ndarray, np.generic))
    items: Iterable[object] = value.values() if isinstance(value, dict) else value  # type: ignore[assignment]
    for item in islice(items, count if depth else 0):
        if type(item) not in SCALARS and not _is_plain(item, _PROBED_PARTS, depth - 1):
            return False
    return True


def is_unfinished_iterator(value: object) -> bool:
    if type(value) is GeneratorType:
        return value.gi_frame is not None
    return _is_iterator(type(value)) and not is_users(type(value))


@by_type
def _is_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and not hasattr(kind, "readable")


def _entries(owner: object, path: Path, found: Found, is_apart: bool) -> Iterator[tuple[Key, object, bool]]:
    """The last value says whether a ``state_dict`` has the entry anyway."""
    kind = type(owner)
    if issubclass(kind, torch.nn.Module):
        yield from module_entries(owner, is_apart)
    elif issubclass(kind, (dict, list, tuple, deque)):
        items = list(islice(items_of(owner), MAX_PARTS + 1))
        if len(items) > MAX_PARTS:
            found.probed.append(path)
            del items[_PROBED_PARTS:]
        for key, value in items:
            if type(key) in (str, int):
                yield DictKey(key) if type(key) is str else key, value, False
    internals: Collection[str] = ()
    if issubclass(kind, (torch.nn.Module, DataLoader)):
        internals = MODULE_INTERNALS if issubclass(kind, torch.nn.Module) else LOADER_INTERNALS
    yield from [(key, value, False) for key, value in list(attributes_of(owner).items()) if key not in internals]


def _native_entries(owner: object) -> Iterator[tuple[Key, object, bool]]:
    """The arrays of an extension type, such as the columns of a data frame, are in no attribute that can be listed."""
    # The collector names a Python object's attributes first, then its class, and then what its native base holds.
    held = list(takewhile(lambda each: each is not type(owner), reversed(gc.get_referents(owner))))[:MAX_PARTS]
    for number, part in enumerate(held):
        if type(part) in (np.ndarray, tuple):
            yield f"{_NATIVE}{number}", part, False


def items_of(container: object) -> Iterator[tuple[Key, object]]:
    """As the built-in type gives them, whatever a subclass would do."""
    if isinstance(container, dict):
        return iter(dict.items(container))
    base = next(base for base in (list, tuple, deque) if isinstance(container, base))
    return enumerate(vars(base)["__iter__"](container))


def attributes_of(owner: object) -> Mapping[str, object]:
    if type(owner) is FunctionType:
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        return {name: _read(type(cell).cell_contents, cell) for name, cell in cells}
    if type_is(owner, type):
        entries = ((name, value) for base in _users_bases(owner)[::-1] for name, value in list(vars(base).items()))
        return {name: value for name, value in entries if not name.endswith("__") and _is_class_state(value)}
    members = {name: _read(member, owner) for name, member in _members(type(owner)).items()}
    return members | own_dictionary(owner) if members else own_dictionary(owner)


def _users_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_users(base)]


def _is_class_state(value: object) -> bool:
    return type(value) in CONTAINERS or is_plain(value) or is_generator(value)


def own_dictionary(owner: object) -> dict[str, object]:
    with suppress(AttributeError):
        attributes: dict[str, object] = object.__getattribute__(owner, "__dict__")
        return attributes
    return {}


@by_type
def _members(kind: type) -> dict[str, MemberDescriptorType]:
    """Attributes in ``__slots__``, and the parts of a bound method or a ``partial``."""
    described = ((name, each) for base in kind.__mro__ for name, each in vars(base).items() if name != "__dict__")
    return {name: each for name, each in described if type(each) is MemberDescriptorType}


def _read(member: object, owner: object) -> object:
    with suppress(AttributeError, ValueError):
        return member.__get__(owner)  # type: ignore[attr-defined]
    return MISSING


def type_is(value: object, kind: type[T]) -> TypeGuard[T]:
    """``isinstance`` would ask a proxy for its ``__class__``."""
    return issubclass(type(value), kind)


def child(owner: object, key: Key) -> object:
    """What a walk finds under ``key``, or ``MISSING``."""
    if type_is(owner, dict) and (value := dict.get(owner, key, MISSING)) is not MISSING:
        return value
    if isinstance(key, int):
        return owner[key] if isinstance(owner, (list, tuple, deque)) and key < len(owner) else MISSING
    if key == _CLASS:
        return type(owner)
    if str(key).startswith(_NATIVE):
        return next((part for name, part, _ in _native_entries(owner) if name == key), MISSING)
    value = attributes_of(owner).get(key, MISSING)
    if value is MISSING and issubclass(type(owner), torch.nn.Module):
        return next((value for name, value, _ in module_entries(owner, is_apart=True) if name == key), MISSING)
    return value


def assign(owner: object, key: Key, value: object) -> None:
    if type(key) is HashedKey:
        raise LookupError("its key is not in the dict")
    key = str(key) if type(key) is DictKey else key
    if isinstance(owner, dict) and key not in own_dictionary(owner):
        dict.__setitem__(owner, key, value)
    elif isinstance(key, int):
        owner[key] = value  # type: ignore[index]
    elif isinstance(owner, type):
        setattr(next((base for base in _users_bases(owner) if key in vars(base)), owner), key, value)
    elif isinstance(owner, torch.nn.Module) and key in dict(owner.named_buffers(recurse=False)):
        setattr(owner, key, value)
    elif key in _members(type(owner)):
        _members(type(owner))[key].__set__(owner, value)
    elif type(owner) is FunctionType:
        raise TypeError(f"{key} is a variable of an enclosing function")
    else:
        vars(owner)[key] = value


def is_inside(path: Path, others: Collection[Path]) -> bool:
    return any(path[:length] in others for length in range(2, len(path)))


def name_of(path: Path) -> str:
    keys = takewhile(lambda key: not str(key).startswith(_NATIVE), path[1:])
    return str(path[0]) + "".join(map(_name_of_key, keys))


def _name_of_key(key: Key) -> str:
    if type(key) is HashedKey:
        return "[…]"
    return f"[{key}]" if isinstance(key, int) else f".{key}"
