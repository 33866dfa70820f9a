"""The records in which a snapshot says what training has changed in a run's objects. They are stored as they are."""

import hashlib
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

Key = str | int
Path = tuple[Key, ...]
"""The name of a root, and then the attributes, keys and indices that lead from it to a value."""
Kept = Mapping[Path, bool]
"""The parts of a value that are the objects that they were, each with whether its numbers are in the same memory."""


class DictKey(str):
    """A key of one of the user's dicts. Unlike the name of an attribute, it may be data."""

    __slots__ = ()


class HashedKey(str):
    """The digest that takes the place of a ``DictKey`` in an ordinary checkpoint."""

    __slots__ = ()


def hashed(key: str) -> HashedKey:
    return HashedKey(hashlib.blake2s(key.encode(errors="replace"), digest_size=8).hexdigest())


def without_keys(path: Path) -> Path:
    return tuple(hashed(key) if type(key) is DictKey else key for key in path)


def leads_through_item(path: Path) -> bool:
    """Whether it has an index or a dict's key."""
    return any(type(key) is not str for key in path)


class Detail(Enum):
    """How much of a value a digest reads. The two for data read no accelerator, which a forked worker must not."""

    FULL = "full"
    SAMPLE = "sample"
    DATA = "data"
    DATA_SAMPLE = "data sample"

    @property
    def is_sample(self) -> bool:
        return self in (Detail.SAMPLE, Detail.DATA_SAMPLE)

    @property
    def reads_devices(self) -> bool:
        return self in (Detail.FULL, Detail.SAMPLE)


class Digest(NamedTuple):
    checksum: int
    """Of the value, with each path in it cut down to its file name."""
    folders: int | None
    """The checksum of what was cut. None in older formats."""
    version: int
    """How often a tensor that was not read whole had been changed in place."""
    detail: Detail


Signature = Digest | bool | int | float | str | None
"""What a value is compared by. A number is its own signature, and ``"nan"`` that of NaN."""
UNKNOWN: Signature = "unknown"
"""Matches no value."""


class Form(Enum):
    VALUE = "value"
    TABLE = "table"
    """An array, or a container that is compared as a whole."""
    BRANCH = "branch"
    """A container whose items are leaves of their own."""


class Leaf(NamedTuple):
    form: Form
    shape: tuple[int, ...] | None
    """None in older formats."""
    signature: Signature


Outline = dict[Path, Leaf]
"""One value, by the keys inside it."""


class Kind(Enum):
    # These are restored from their state.
    GLOBAL = "global"
    """One of the process's own generators."""
    GENERATOR = "generator"
    STAMP = "stamp"
    """A process id that is kept beside a generator."""
    NUMBER = "number"
    SINGLE = "single"
    """A tensor or array of one number, or an empty container."""
    VALUE = "value"
    RESULT = "result"
    """A tensor with a graph."""
    ALIASES = "aliases"
    REWIND = "rewind"
    """Takes back what a validation that was cut short had changed in a ``state_dict``."""

    # These are compared with their signature, and named if they differ.
    LOST = "lost"
    """It could not be stored, so none of its owner's attributes is restored."""
    UNSAVED = "unsaved"
    """It is not stored, and its owner can do without it."""
    OBJECT = "object"
    """An object of the user's that training has made."""
    LIBRARY_OBJECT = "library object"
    FLAG = "flag"
    UNCHANGED = "unchanged"
    """An array that the new process has to make as the old one did."""

    CLOCK = "clock"
    """A number that has followed a clock twice. It is left alone."""
    MAYBE_CLOCK = "maybe clock"
    """It is left alone too, and named unless the next life sets it from the clock."""
    NOTE = "note"
    PARTIAL = "partial"
    """Says that an attribute that is not among these changes may have changed all the same."""


class Change(NamedTuple):
    kind: Kind
    state: object = None
    signature: Signature = None
    reason: str = ""
    """Words that can follow the attribute's name."""
    kept: Kept | None = None


Changes = dict[Path, Change]

RANDOM_KINDS = (Kind.GLOBAL, Kind.GENERATOR, Kind.STAMP)
VALUE_KINDS = (Kind.NUMBER, Kind.SINGLE, Kind.VALUE, Kind.RESULT)
ALIASES: Path = ("", "aliases")
PARTIAL: Changes = {("", "partial"): Change(Kind.PARTIAL)}

STORED_TYPES: dict[str, type] = {
    "dict_key": DictKey,
    "hashed_key": HashedKey,
    "detail": Detail,
    "digest": Digest,
    "form": Form,
    "leaf": Leaf,
    "kind": Kind,
    "change": Change,
}
"""These names are part of the stored format."""
