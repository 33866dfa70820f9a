"""Describes how a value starts, leaf by leaf, so that the next life can tell which leaves its script has edited."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from ..changes import Detail, Digest, Form, Key, Leaf, Outline, Path, Signature
from ..values import CONTAINERS, SCALARS, is_record
from .signatures import Signer, as_plain, is_array, length_of
from .walk import MAX_PARTS, attributes_of, items_of

_MOST_LEAVES = 1024


def leaf_of(value: object, signature: Signature) -> Leaf:
    """For a value that is compared as a whole."""
    if is_array(value):
        with_shape = cast("np.generic", value)
        return Leaf(Form.TABLE, () if getattr(value, "is_nested", False) else tuple(with_shape.shape), signature)
    if type(value) in CONTAINERS and not _holds_text(value):
        return Leaf(Form.TABLE, (length_of(value),), signature)
    return Leaf(Form.VALUE, (), signature)


def _holds_text(value: object, depth: int = 3) -> bool:
    if type(value) not in CONTAINERS or not depth:
        return type(value) in (str, bytes)
    items = value.values() if isinstance(value, dict) else cast("list[object]", value)
    return any(_holds_text(item, depth - 1) for item, _ in zip(items, range(4), strict=False))


def outline_of(value: object, detail: Detail, signer: Signer) -> Outline:
    outline: Outline = {}
    queue = deque[tuple[Path, object]]([((), as_plain(value))])
    while queue:
        keys, part = queue.popleft()
        items = _branches(part) if detail is Detail.FULL and len(keys) < 4 else None
        if items is None or len(outline) + len(queue) + len(items) > _MOST_LEAVES:
            outline[keys] = leaf_of(part, signer.sign(part, detail))
        else:
            outline[keys] = Leaf(Form.BRANCH, (len(items),) if isinstance(part, list | tuple | deque) else (), None)
            queue += (((*keys, key), as_plain(item)) for key, item in items)
    signer.charge(len(outline))
    return outline


def _branches(value: object) -> list[tuple[Key, object]] | None:
    if type(value) in SCALARS or not (type(value) in CONTAINERS or is_record(type(value))):
        return None
    if isinstance(value, set | frozenset):
        return None
    if not isinstance(value, dict | list | tuple | deque):
        return list(attributes_of(value).items())
    items = [item for item, _ in zip(items_of(value), range(MAX_PARTS + 1), strict=False)]
    is_small = len(items) <= MAX_PARTS and all(type(key) in (str, int) for key, _ in items)
    return items if is_small else None


def is_same(one: Leaf | None, other: Leaf | None, counts_folders: bool = True) -> bool:
    if one is None or other is None:
        return one is other
    if None not in (one.shape, other.shape) and (one.form, one.shape) != (other.form, other.shape):
        return False
    first, second = one.signature, other.signature
    if not (isinstance(first, Digest) and isinstance(second, Digest)):
        return first == second
    if first.detail is not second.detail:  # the two lives' budgets have run out at different places
        return True
    are_folders_same = not counts_folders or None in (first.folders, second.folders) or first.folders == second.folders
    return first.checksum == second.checksum and are_folders_same


def differing_leaves(new: Outline, others: list[Outline]) -> Iterator[Path]:
    """Where ``new`` is like none of the others. Only the first of them counts for leaves that ``new`` lacks."""
    found = set[Path]()
    everywhere: Mapping[Path, Leaf] = others[0] | new
    for keys in sorted(everywhere, key=len):
        is_below = any(keys[:length] in found for length in range(len(keys)))
        leaf = new.get(keys)
        if not is_below and not any(is_same(leaf, other.get(keys)) for other in others if leaf or other is others[0]):
            found.add(keys)
            yield keys
