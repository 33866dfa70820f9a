"""The script wins: a saved value is restored only where the new script starts it as the old one did."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import cast

import numpy as np
import torch

from ...base.log import note_swallowed
from ..changes import VALUE_KINDS, Change, Changes, Detail, Digest, Form, Kind, Leaf, Outline, Path
from ..comparison import ScriptComparison
from ..values import dumps, loads
from .in_place import with_part
from .outlines import differing_leaves, is_same, outline_of
from .signatures import Signer, as_plain, digest_of
from .tracker import ObjectTracker
from .walk import MISSING, child

Starts = dict[Path, list[Outline]]
"""How the script had set each attribute that training has changed."""


def starts_of(changes: Changes, tracker: ObjectTracker) -> Starts:
    return {path: tracker.baseline.outlines_at(path) for path, change in changes.items() if change.kind in VALUE_KINDS}


def outlines_now(starts: Starts, value_at: Callable[[Path], object]) -> dict[Path, Outline]:
    """Of the tables among them."""
    outlines = {}
    for path, (old, *_) in starts.items():
        if any(leaf.form is Form.TABLE for leaf in old.values()) and (value := value_at(path)) is not MISSING:
            outlines[path] = outline_of(value, _detail_of(old), Signer(0))
    return outlines


class Edits:
    """Compares the two scripts' starts. It is used once, right after the baseline is taken."""

    def __init__(
        self,
        tracker: ObjectTracker,
        script: ScriptComparison,
        before_loading: dict[Path, Outline],
        weights: Callable[[], Iterable[torch.Tensor]],
    ) -> None:
        self._tracker, self._before_loading, self._weights = tracker, before_loading, weights
        self._script = script
        self._weight_checksums: dict[object, set[int]] = {}
        self.edited: list[Path] = []
        """The leaves that stay as the new script sets them."""
        self.overruled: list[Path] = []
        """The tables that start otherwise, most likely by chance, and are restored."""
        self.out_of_range: list[Path] = []
        """The whole numbers that are not restored, since they may be places in a table that has become smaller."""

    def applied_to(self, changes: Changes, starts: Starts) -> Changes:
        result = dict(changes)
        for path, old in starts.items():
            if path in changes and (leaves := self._edited_leaves(path, changes[path], old)):
                merged = None if () in leaves else self._merged(path, changes[path], leaves)
                self.edited += [path] if merged is None else [(*path, *keys) for keys in leaves]
                if merged is None:
                    del result[path]
                else:
                    result[path] = merged
        for table in changes.keys() - result.keys():
            self.out_of_range += self._places_past_the_end(table, starts[table][0].get(()), result)
        return {path: change for path, change in result.items() if path not in self.out_of_range}

    def _places_past_the_end(self, table: Path, before: Leaf | None, changes: Changes) -> Iterator[Path]:
        now = self._tracker.baseline.outlines_at(table)[0].get(())
        if not (before and now and before.shape and now.shape):
            return
        for path, change in changes.items():
            if path[:-1] == table[:-1] and change.kind in (Kind.NUMBER, Kind.SINGLE):
                value = _value_of(change)
                number = (
                    value.item() if isinstance(value, torch.Tensor | np.generic) and 0 not in value.shape else value
                )
                sizes = zip(before.shape, now.shape, strict=False)
                if type(number) is int and any(new <= number <= old and new < old for old, new in sizes):
                    yield path

    def _edited_leaves(self, path: Path, change: Change, old: list[Outline]) -> list[Path]:
        new = self._tracker.baseline.outlines_at(path)
        if not new[0] or any(not list(differing_leaves(each, [start])) for each in new for start in old):
            return []
        # A script that restores the value by itself starts it as it was saved.
        saved = outline_of(_value_of(change), _detail_of(new[0]), Signer(0))
        if any(not list(differing_leaves(each, [saved])) for each in new):  # perhaps only before the sanity check
            return []
        edited = []
        for keys in differing_leaves(new[0], [*old, saved]):
            before, now = old[0].get(keys), new[0].get(keys)
            if not (self._script.is_continuation and before and now and _are_like_tables(before, now)):
                edited.append(keys)
                continue
            early = self._before_loading.get(path, {}).get(keys)
            if is_same(early, now) and self._script.has_same_seeds:
                edited.append(keys)
            elif not (is_same(early, before) or self._copies_a_weight(now)):
                self.overruled.append((*path, *keys))
        return edited

    def _copies_a_weight(self, leaf: Leaf) -> bool:
        if not isinstance(leaf.signature, Digest):
            return False
        kind = (leaf.shape, leaf.signature.detail)
        if kind not in self._weight_checksums:
            alike = (each for each in self._weights() if tuple(each.shape) == leaf.shape)
            self._weight_checksums[kind] = {digest_of(each, leaf.signature.detail).checksum for each in alike}
        return leaf.signature.checksum in self._weight_checksums[kind]

    def _merged(self, path: Path, change: Change, leaves: list[Path]) -> Change | None:
        """The saved value with the script's leaves. None if training has left no place for them."""
        value, current = _value_of(change), self._tracker.value_at(path)
        try:
            for keys in leaves:
                if (part := as_plain(reduce(child, keys, current))) is MISSING:
                    cast("dict[object, object]", reduce(child, keys[:-1], value)).pop(keys[-1], None)
                else:
                    value = with_part(value, keys, part)
            return change._replace(state=dumps(value))
        except Exception as error:
            note_swallowed(error, "merge an edit into a saved value")
            return None


def _value_of(change: Change) -> object:
    return change.state if change.kind is Kind.NUMBER else loads(cast("bytes", change.state))


def _detail_of(outline: Outline) -> Detail:
    root = outline.get(())
    return root.signature.detail if root is not None and isinstance(root.signature, Digest) else Detail.FULL


def _are_like_tables(one: Leaf, other: Leaf) -> bool:
    return one.form is other.form is Form.TABLE and one.shape == other.shape
