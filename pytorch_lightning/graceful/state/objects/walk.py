"""One bounded walk over what the objects of a run refer to. It reads attributes, and calls none of their code."""

import gc
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from itertools import chain, islice, takewhile
from queue import Queue
from types import FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Literal, NamedTuple, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...base.torch_internals.objects import LOADER_INTERNALS, MODULE_INTERNALS, is_torch_machinery, module_entries
from ..generators import is_generator
from ..values import CONTAINERS, SCALARS

MAX_DEPTH = 10
MAX_PARTS = 256
MAX_GENERATORS = 128
_PROBED_PARTS = 4
_CLASS, _NATIVE = "__class__", "__native__"


class _Missing(Enum):
    """An enum, since it has to be itself in a spawned worker too."""

    MISSING = 0


MISSING: object = _Missing.MISSING

T = TypeVar("T")
Key = str | int
Path = tuple[Key, ...]
Role = Literal["own", "library", "elsewhere", "helper", "foreign"]
"""Whose attributes these are: the user's; a library's that we restore too; saved by a ``state_dict``; a library's or a
closure's that we only compare; or machinery, of which only the generators matter."""


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """``cache``, in a form that the type checker accepts for classes."""
    return cast("Callable[[type], T]", cache(function))


@dataclass(frozen=True)
class Scope:
    """Where a walk goes. ``role_of`` decides for the objects that the caller knows, and "skip" leaves one out."""

    max_objects: int
    role_of: Callable[[object], Role | Literal["skip"] | None]
    internals: Callable[[object], Collection[str]] = lambda _: ()
    # Whether the checkpoint has the weights of this module, or this parameter. It lacks those of a callback's copy.
    has_weights: Callable[[object], bool] = lambda _: True
    # What a worker shares with the main process is the main process's to restore.
    skips_shared: bool = False


class Slot(NamedTuple):
    path: Path
    owner: object
    value: object
    role: Role
    is_data: bool


@dataclass
class Found:
    objects: list[object] = field(default_factory=list)
    generators: list[Slot] = field(default_factory=list)
    attributes: list[Slot] = field(default_factory=list)
    helpers_attributes: list[Slot] = field(default_factory=list)
    # Of a container with too many parts, only the first few were looked at.
    probed: list[Path] = field(default_factory=list)
    unseen: list[Path] = field(default_factory=list)


def walk(roots: Mapping[str, object], scope: Scope) -> Found:
    found, seen, classes = Found(), set[int](), set[type]()
    # A helper object from the same package as the model or the dataset is a part of it.
    packages: dict[str, Role] = {}
    queue = deque((Slot((name,), roots, root, "own", False), 0) for name, root in roots.items())
    while queue:
        parent, depth = queue.popleft()
        owner = parent.value
        if id(owner) in seen or (role := scope.role_of(owner) or _role(parent, packages)) == "skip":
            continue
        if depth > MAX_DEPTH or len(seen) >= scope.max_objects:
            found.unseen += [parent.path] * (role == "own" and type(owner) not in CONTAINERS)
            continue
        seen.add(id(owner))
        found.objects += [owner] * (not type_is(owner, type))
        if role == "own" and type(owner) not in classes and is_users(type(owner)):
            classes.add(type(owner))
            queue.append((Slot((*parent.path, _CLASS), owner, type(owner), role, parent.is_data), depth))
        is_data = parent.is_data or issubclass(type(owner), Dataset | Sampler | DataLoader)
        if role in ("own", "library") and (len(parent.path) == 1 or issubclass(type(owner), Dataset | Sampler)):
            packages.setdefault(_package(type(owner)), role)
        internals = scope.internals(owner)
        is_apart = role in ("own", "library") and type_is(owner, torch.nn.Module) and not scope.has_weights(owner)
        native = _native_entries(owner) if role == "helper" and not issubclass(type(owner), _HOLDERS) else ()
        for key, value, is_saved in chain(_entries(owner, parent.path, found, is_apart), native):
            if key in internals or (scope.skips_shared and type(value) is torch.Tensor and value.is_shared()):
                continue
            slot = Slot((*parent.path, key), owner, value, "elsewhere" if is_saved else role, is_data)
            if is_generator(value):
                if id(value) not in seen:
                    found.generators.append(slot)
                seen.add(id(value))
                continue
            if type_is(value, torch.nn.Parameter):
                if role not in ("own", "library") or id(value) in seen or scope.has_weights(value):
                    continue
                seen.add(id(value))
            if role != "foreign":
                (found.helpers_attributes if role == "helper" else found.attributes).append(slot)
            if _is_worth_entering(value):
                queue.append((slot, depth + (not issubclass(type(value), torch.nn.Module))))
    found.unseen += [slot.path for slot in found.generators[MAX_GENERATORS:]]
    del found.generators[MAX_GENERATORS:]
    return found


def _role(slot: Slot, packages: Mapping[str, Role]) -> Role:
    kind = type(slot.value)
    unsaved: Role = "foreign" if slot.role in ("foreign", "elsewhere") or _package(kind) == "torch" else "helper"
    if _is_torch_machinery(kind):
        return "foreign"
    if issubclass(kind, FunctionType | MethodType | partial):
        return unsaved
    is_part_of_a_state = slot.role == "elsewhere" and not issubclass(type(slot.owner), DataLoader)
    if is_part_of_a_state or issubclass(kind, (type, *_HOLDERS)):
        return slot.role
    if is_users(kind):
        return "own"
    if _package(kind) != "torch" and _package(kind) in packages:
        return packages[_package(kind)]
    if issubclass(kind, torch.nn.Module | DataLoader):
        return "library"
    is_stateful = hasattr(kind, "load_state_dict")
    if issubclass(kind, Dataset | Sampler):  # a library's own state describes a pass, which we rebuild in other ways
        return "foreign" if is_stateful else "library"
    return "library" if is_stateful else unsaved


@by_type
def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@by_type
def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ == "__main__"
    return "site-packages" not in file and "dist-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


_is_torch_machinery = by_type(is_torch_machinery)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HOLDERS = (dict, list, tuple, deque, UserDict, UserList, SimpleNamespace, Namespace, FunctionType, MethodType, partial)


def _is_worth_entering(value: object) -> bool:
    kind = type(value)
    if kind in CONTAINERS:
        return not is_plain(value)
    return _has_parts(kind)


@by_type
def _has_parts(kind: type) -> bool:
    if issubclass(kind, (*SCALARS, torch.Tensor, np.ndarray, np.generic, type, ModuleType, Enum)):
        return False
    is_standard = kind.__module__ != "__main__" and _package(kind) in sys.stdlib_module_names
    return issubclass(kind, (*_HOLDERS, Queue)) or not is_standard


def is_plain(value: object, depth: int = 4) -> bool:
    """Whether it holds only numbers, text and arrays, as far as its first items show."""
    if type(value) in CONTAINERS and isinstance(value, dict | list | tuple | deque | set | frozenset):
        count = MAX_PARTS if len(value) <= MAX_PARTS and depth == 4 else _PROBED_PARTS
        items = islice(value.values() if isinstance(value, dict) else value, count)
        return depth == 0 or all(is_plain(item, depth - 1) for item in items)
    return type(value) in SCALARS or type(value) is torch.Tensor or issubclass(type(value), np.ndarray | np.generic)


def is_unfinished_iterator(value: object) -> bool:
    if type(value) is GeneratorType:
        return value.gi_frame is not None
    return issubclass(type(value), Iterator) and not hasattr(type(value), "readable") and not is_users(type(value))


def _entries(owner: object, path: Path, found: Found, is_apart: bool) -> Iterator[tuple[Key, object, bool]]:
    """The last value says whether a ``state_dict`` has the entry anyway."""
    kind = type(owner)
    if issubclass(kind, torch.nn.Module):
        yield from module_entries(owner, is_apart)
    elif issubclass(kind, dict | list | tuple | deque):
        items = list(islice(_items(owner), MAX_PARTS + 1))
        found.probed += [path] * (len(items) > MAX_PARTS)
        for key, value in items[:_PROBED_PARTS] if len(items) > MAX_PARTS else items:
            if type(key) in (str, int):
                yield key, value, False
    internals = (
        MODULE_INTERNALS if issubclass(kind, torch.nn.Module) else LOADER_INTERNALS * issubclass(kind, DataLoader)
    )
    yield from ((key, value, False) for key, value in list(attributes_of(owner).items()) if key not in internals)


def _native_entries(owner: object) -> Iterator[tuple[Key, object, bool]]:
    """The arrays of an extension type, such as the columns of a data frame, are in no attribute that can be listed."""
    # The collector names a Python object's attributes first, then its class, and then what its native base holds.
    held = list(takewhile(lambda each: each is not type(owner), reversed(gc.get_referents(owner))))[:MAX_PARTS]
    for number, part in enumerate(held):
        if type(part) in (np.ndarray, tuple):
            yield f"{_NATIVE}{number}", part, False


def _items(container: object) -> Iterator[tuple[Key, object]]:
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
    if key == _CLASS:
        return type(owner)
    if str(key).startswith(_NATIVE):
        return next((part for name, part, _ in _native_entries(owner) if name == key), MISSING)
    if isinstance(key, int):
        return owner[key] if isinstance(owner, list | tuple | deque) and key < len(owner) else MISSING
    value = attributes_of(owner).get(key, MISSING)
    if value is MISSING and issubclass(type(owner), torch.nn.Module):
        return next((value for name, value, _ in module_entries(owner, is_apart=True) if name == key), MISSING)
    return value


def assign(owner: object, key: Key, value: object) -> None:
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
    return str(path[0]) + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
