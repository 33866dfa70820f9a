"""The form in which changed belongings are stored, and how each is put back in its place."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Literal, cast

import torch

from .. import generators
from ..values import loads
from . import aliases, stamps
from .in_place import Kept, merged, with_part
from .walk import MISSING, Path, assign, child, name_of, type_is

Kind = Literal[
    "global", "generator", "stamp", "number", "value", "mutated", "aliases",
    "flag", "unchanged", "clock", "object", "lost", "unsaved", "note", "rewind",
]  # fmt: skip
Entry = tuple[Kind, object]
"""The first seven kinds hold a state. The others hold a signature to compare with, or a reason."""
Changes = dict[Path, Entry]
Mutation = tuple[bytes, Kept]
RESTORED = ("number", "value", "mutated")


class Places:
    def __init__(self, roots: Callable[[], Mapping[str, object]]) -> None:
        self._roots = roots
        self._reached_by_gradients: dict[Path, bool] = {}
        """Each with whether that is yet to be told."""

    def apply(self, changes: Changes, notes: list[str]) -> None:
        if states := {str(path[1]): state for path, (kind, state) in changes.items() if kind == "global"}:
            generators.set_global_states(states)
        for path, (kind, state) in sorted(changes.items(), key=_order_of_restoring):
            try:
                if kind == "generator":
                    self._put_generator(path, *cast("generators.GeneratorState", state))
                elif kind == "stamp":
                    stamps.renew(self.value_at(path[:-1]), stamps.Stamp._make(cast("tuple[object, ...]", state)))
                elif kind == "mutated":
                    data, kept = cast("Mutation", state)
                    self.put(path, self._loaded(path, data), kept)
                elif kind in RESTORED:
                    self.put(path, state if kind == "number" else self._loaded(path, cast("bytes", state)), {})
                elif kind == "aliases":
                    for alias in map(aliases.Alias._make, cast("list[tuple[object, ...]]", state)):
                        path = alias.attribute  # for the note
                        self._put_alias(alias, is_restored=path in changes)
            except Exception as error:
                is_gone = any(self.value_at(path[:-1]) is nothing for nothing in (MISSING, None))
                notes.append(f"{name_of(path)} {'is not there' if is_gone else f'could not be restored ({error})'}")

    def _loaded(self, path: Path, data: bytes) -> object:
        def on_gradient() -> None:
            self._reached_by_gradients.setdefault(path, True)

        return loads(data, on_gradient)

    def late_notes(self) -> Iterator[str]:
        for path in [path for path, is_news in self._reached_by_gradients.items() if is_news]:
            self._reached_by_gradients[path] = False
            yield f"a gradient should have flowed through {name_of(path)} to a step before the save"

    def _put_generator(self, path: Path, kind: str, state: object) -> None:
        if generators.kind_of(self.value_at(path)) != kind:
            self.put(path, generators.make(kind), {})
        generators.set_state(self.value_at(path), state)

    def put(self, path: Path, value: object, kept: Kept) -> None:
        current = self.value_at(path)
        value = merged(current, value, {(): False} | kept if type_is(current, torch.nn.Parameter) else kept)
        if value is not current:
            assign(self.value_at(path[:-1]), path[-1], value)

    def _put_alias(self, alias: aliases.Alias, is_restored: bool) -> None:
        current = self.value_at(alias.attribute)
        if not is_restored or type_is(current, torch.nn.Parameter):
            return
        part = aliases.in_place_of(reduce(child, alias.keys, current), self.value_at(alias.origin), alias.window)
        if part is not MISSING:
            self.put(alias.attribute, with_part(current, alias.keys, part), {})

    def value_at(self, path: Path) -> object:
        return reduce(child, path, cast("object", dict(self._roots())))


def _order_of_restoring(change: tuple[Path, Entry]) -> tuple[bool, int, bool]:
    path, (kind, _) = change
    return kind == "aliases", len(path), kind == "stamp"
