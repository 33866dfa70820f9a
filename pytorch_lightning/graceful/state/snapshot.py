"""What one rank is at one place, as a value."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from .component import Component, Frozen, Perishable, Place, SaveRequest, noting_errors


@dataclass(frozen=True)
class Snapshot:
    place: Place
    parts: dict[str, object]
    notes: list[str] = field(default_factory=list)
    """The reasons why resuming from it will not be exact."""
    saver: str | None = None
    """At the three ends: the ``state_key`` of the callback that saved. The receivers after it have yet to be called."""

    def public(self, components: Mapping[str, Component]) -> "Snapshot":
        states, notes = {}, list(self.notes)
        for name in [name for name in components if name in self.parts]:
            with noting_errors(f"the {name} could not be saved", notes):
                if (state := components[name].public_state(self.parts[name])) is not None:
                    states[name] = state
        return Snapshot(self.place, states, notes, self.saver)

    def load(self, parts: Mapping[str, Component], notes: list[str]) -> None:
        for name, part in parts.items():
            if name in self.parts:
                with noting_errors(f"the {name} could not be restored", notes):
                    part.load_state_dict(self.parts[name], notes)


class Bookmark:
    """A snapshot that is not written out yet, and mostly never will be."""

    def __init__(self, parts: Mapping[str, Component], place: Place, at_risk: Collection[str]) -> None:
        """Only the parts ``at_risk`` can change before it is written out."""
        self.place, self._parts = place, parts
        self._notes: list[str] = []
        self._frozen: dict[str, Frozen] = {}
        for name in at_risk:
            with noting_errors(f"the {name} could not be saved", self._notes):
                self._frozen[name] = parts[name].freeze(place)

    def is_intact(self) -> bool:
        frozen: list[object] = list(self._frozen.values())
        return all(each.is_intact() for each in frozen if isinstance(each, Perishable))

    def snapshot(self, saving: SaveRequest) -> Snapshot:
        states = {}
        for name, part in self._parts.items():
            with noting_errors(f"the {name} could not be saved", saving.notes):
                frozen = self._frozen.get(name)
                states[name] = part.state_dict(self.place, saving) if frozen is None else frozen(saving)
        return Snapshot(self.place, states, self._notes + saving.notes, saving.saver)
