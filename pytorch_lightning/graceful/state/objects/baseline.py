"""What the script has made of each attribute before training, against which changes are found."""

import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..changes import Detail, Digest, Form, Kind, Leaf, Outline, Path, without_keys
from ..values import CONTAINERS, SCALARS, dumps, is_dense
from .in_place import Addresses, addresses, item_bound
from .outlines import leaf_of, outline_of
from .scan import Scan
from .signatures import NUMBERS, Observed, Signer, copied, is_array, length_of
from .walk import MAX_PARTS, MISSING, Layer, Role, name_of

_SMALL_BYTES = 256
_FEW_ITEMS = 16


class InitialValue(NamedTuple):
    signature: object = MISSING
    addresses: Addresses = {}  # noqa: RUF012
    small_value: object = MISSING
    length: int = -1
    outlines: tuple[Outline, ...] = ()
    """A second one is from before the sanity check, which a resume skips."""
    records: int | None = None
    """For a list of records that is past the budget: which objects it holds. What is inside them is not read again."""


_ABSENT = InitialValue()


def digest_of_state(state: object) -> int:
    """Of a generator's."""
    return zlib.crc32(dumps(state))


@dataclass
class Baseline:
    """It holds ids, digests and small copies, and no object of the user's."""

    values: dict[Path, InitialValue] = field(default_factory=dict)
    layers: dict[Path, Layer] = field(default_factory=dict)
    generators: dict[Path, int] = field(default_factory=dict)
    object_ids: set[int] = field(default_factory=set)
    sampled: list[Path] = field(default_factory=list)
    """The attributes for which the budget has left only a sample."""

    @classmethod
    def of(cls, scan: Scan, work: int) -> "Baseline":
        baseline, signer = cls(layers=scan.found.layers, object_ids=set(map(id, scan.found.objects))), Signer(work)
        # What is only compared, or is saved anyway, gets what is left of the budget.
        for seen in sorted(scan.attributes.values(), key=lambda each: each.slot.role in (Role.HELPER, Role.ELSEWHERE)):
            is_followed = seen.slot.role in (Role.OWN, Role.LIBRARY)
            if signer.is_spent and is_followed and (length_of(seen.value) > _FEW_ITEMS or is_array(seen.value)):
                baseline.sampled.append(seen.slot.path)
            baseline.values[seen.slot.path] = _initial_value(seen, signer)
        for path, change in scan.states.items():
            if change.kind is Kind.GENERATOR:
                baseline.generators[path] = digest_of_state(change.state)
        return baseline

    def at(self, path: Path) -> InitialValue:
        if (initial := self.values.get(path)) is not None:
            return initial
        if (layer := self.layers.get(path[:-1])) is not None and path[-1] in layer.settings:
            value = layer.settings[str(path[-1])]
            return InitialValue(Signer(1).sign(value, Detail.FULL), small_value=_if_small(value))
        return _ABSENT

    def outlines_at(self, path: Path) -> list[Outline]:
        """An attribute that was not there has an empty outline."""
        initial = self.at(path)
        if initial.outlines:
            return list(initial.outlines)
        if initial.signature is MISSING:
            return [{}]
        return [{(): Leaf(Form.VALUE, (), initial.signature)}]  # type: ignore[arg-type]

    def generator_starts(self) -> dict[Path, int]:
        return {without_keys(path): digest for path, digest in self.generators.items()}

    def carry_on(self, starts: dict[Path, int]) -> None:
        """A continuation has the run's generators, and so the starts of the run's first life."""
        self.generators = {path: starts.get(without_keys(path), own) for path, own in self.generators.items()}

    def sampled_names(self) -> list[str]:
        return [name_of(without_keys(path)) for path in self.sampled[:256]]

    def has_changed(self, seen: Observed, signer: Signer) -> bool:
        path, value = seen.slot.path, seen.value
        if (layer := self.layers.get(path)) is not None:
            return type(value) is not layer.kind
        initial = self.at(path)
        if initial.signature is MISSING or initial.length not in (-1, length_of(value)):
            return True
        if initial.records is not None and initial.records == _records_in(value):
            return False
        detail = initial.signature.detail if isinstance(initial.signature, Digest) else Detail.DATA_SAMPLE
        if detail.is_sample and initial.addresses.get((), (id(seen.slot.value),))[0] != id(seen.slot.value):
            return is_array(value) or signer.sign(value, detail) != initial.signature
        return signer.sign(value, detail, seen.version) != initial.signature

    def count_as_changed(self, earlier: "Baseline", paths: list[Path]) -> None:
        """For what the sanity check has changed since ``earlier``."""
        self.generators |= {path: digest for path, digest in earlier.generators.items() if path in self.generators}
        for path in paths:
            own, before = self.at(path).addresses, earlier.at(path).addresses
            is_same_object = () in own and own[()][0] == before.get((), (0, 0))[0]
            outlines = (*self.outlines_at(path), *earlier.outlines_at(path))
            self.values[path] = InitialValue(addresses=own if is_same_object else {}, outlines=outlines)
            if path[:-1] in self.layers:
                self.layers[path[:-1]] = earlier.layers.get(path[:-1], self.layers[path[:-1]])

    # From one tracker to the next one of the same objects

    def hand_over(self, scan: Scan, work: int) -> None:
        """Or the next tracker would take the work of training for the script's."""
        left, anchors = Baseline.of(scan, work), _anchors(scan)
        for anchor in anchors.values():
            _handed_over.pop(id(anchor), None)
        for path in (*left.values, *left.generators):
            if (length := _anchor_length(path, anchors)) is not None:
                anchor = anchors[path[:length]]
                if id(anchor) not in _handed_over:
                    _handed_over[id(anchor)] = _HandedObject(weakref.ref(anchor, partial(_forget, id(anchor))), {})
                item = _HandedValue(self.at(path), self.generators.get(path), left.at(path).signature)
                _handed_over[id(anchor)].items[path[length:]] = item

    def take_over(self, scan: Scan) -> None:
        """What was handed over counts, unless the attribute has been set since."""
        anchors = _anchors(scan) if _handed_over else {}
        for anchor_path, anchor in anchors.items():
            handed = _handed_over.pop(id(anchor), None)
            if handed is None:
                continue
            for keys, item in handed.items.items():
                path = (*anchor_path, *keys)
                if item.generator is not None and path in self.generators:
                    self.generators[path] = item.generator
                elif self.at(path).signature == item.last_signature:
                    self.values[path] = item.initial
                    if path[:-1] in self.layers:  # so that the walk enters it
                        settings = self.layers[path[:-1]].settings | {"": None}
                        self.layers[path[:-1]] = self.layers[path[:-1]]._replace(settings=settings)


class _HandedValue(NamedTuple):
    initial: InitialValue
    generator: int | None
    last_signature: object


class _HandedObject(NamedTuple):
    anchor: "weakref.ref[object]"
    items: dict[Path, _HandedValue]


_handed_over: dict[int, _HandedObject] = {}


def _forget(identity: int, _: object) -> None:
    _handed_over.pop(identity, None)


def _anchors(scan: Scan) -> dict[Path, object]:
    """The objects that can be referred to weakly, and so be known again."""
    anchors = {}
    for path, owner in zip(scan.found.paths, scan.found.objects, strict=True):
        with suppress(TypeError):
            weakref.ref(owner)
            anchors[path] = owner
    return anchors


def _anchor_length(path: Path, anchors: dict[Path, object]) -> int | None:
    lengths: Iterator[int] = (length for length in range(len(path) - 1, 0, -1) if path[:length] in anchors)
    return next(lengths, None)


def _initial_value(seen: Observed, signer: Signer) -> InitialValue:
    slot, value, detail = seen.slot, seen.value, signer.detail_for(seen.slot)
    signature = signer.sign(value, detail, seen.version)
    if slot.role in (Role.HELPER, Role.ELSEWHERE):
        return InitialValue(signature, addresses(slot.value, 0))
    if not (type(value) in CONTAINERS or is_array(value)):
        return InitialValue(signature, small_value=_if_small(value))
    places = addresses(slot.value, 0 if detail.is_sample else item_bound(slot))
    signer.charge(len(places))
    is_one_leaf = detail is not Detail.FULL or is_array(value) or length_of(value) > MAX_PARTS
    outline: Outline = {(): leaf_of(value, signature)} if is_one_leaf else outline_of(value, detail, signer)
    is_on_device = isinstance(value, torch.Tensor) and not value.is_cpu
    small_value = MISSING if slot.is_data and is_on_device else _if_small(value)
    records = _records_in(value) if detail.is_sample else None
    return InitialValue(signature, places, small_value, length_of(value), (outline,), records)


def _records_in(value: object) -> int | None:
    if type(value) is list and len(value) > _FEW_ITEMS and type(value[0]) in (dict, tuple):
        return hash(tuple(map(id, value[:: len(value) // MAX_PARTS + 1])))
    return None


def _if_small(value: object) -> object:
    if type(value) in NUMBERS:
        return value
    if is_dense(value) or type(value) is np.ndarray:
        return copied(value) if value.nbytes <= _SMALL_BYTES else MISSING
    if type(value) is list and len(value) <= MAX_PARTS and SCALARS.issuperset(map(type, value)):
        return list(value)
    return MISSING
