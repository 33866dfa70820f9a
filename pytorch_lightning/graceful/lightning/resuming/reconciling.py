"""Takes out of a snapshot what the new script overrules, and says what that was."""

from collections.abc import Sequence
from typing import cast

from ...base.console import announce
from ...state.changes import Kind, Path
from ...state.comparison import ScriptComparison
from ...state.component import noting_errors
from ...state.objects.walk import name_of
from ...state.snapshot import Snapshot
from ..following.attributes import AttributesState
from ..following.components import Components, GeneratorsState
from ..following.data import DataState


def listed(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:4]) + (f" and {len(unique) - 4} more" if len(unique) > 4 else "")


class Reconciliation:
    """Made before Lightning loads the module, to see what the script alone has made."""

    def __init__(self, parts: Components, snapshot: Snapshot) -> None:
        self._parts, self._snapshot = parts, snapshot
        self._before_loading = {}
        if (attributes := self._saved_attributes) is not None:
            with noting_errors("the script's values could not be read", []):
                self._before_loading = parts.attributes.outlines_before_loading(attributes)
        self.has_lost_metrics = False

    @property
    def _saved_attributes(self) -> AttributesState | None:
        return cast("AttributesState | None", self._snapshot.parts.get("attributes"))

    def compare(self, *, is_continuation: bool, is_from_finished_run: bool, has_same_seed: bool) -> ScriptComparison:
        saved = cast("GeneratorsState | None", self._snapshot.parts.get("random generators"))
        starts = None if saved is None else saved["starts"]
        return ScriptComparison(
            is_continuation=is_continuation,
            is_from_finished_run=is_from_finished_run,
            has_same_seeds=has_same_seed if starts is None else self._parts.generators.start_as(starts),
            has_same_global_seed=has_same_seed,
        )

    def apply(self, script: ScriptComparison, notes: list[str]) -> None:
        """Right after the baseline."""
        states = self._snapshot.parts
        if "random generators" in states:
            saved = cast("GeneratorsState", states["random generators"])
            states["random generators"] = self._parts.generators.reconcile(saved, script)
        if (attributes := self._saved_attributes) is None:
            return
        del states["attributes"]  # they stay out if they cannot be compared
        with noting_errors("the attributes could not be compared with the script's", notes):
            about_to_be_reset = self._drop_lost_metrics(attributes)
            result = self._parts.attributes.reconcile(attributes, script, self._before_loading, about_to_be_reset)
            states["attributes"] = result.state
            self._drop_from_builds(attributes["changes"].keys() - result.state["changes"].keys(), result.edited)
            if script.is_continuation:
                notes += [
                    f"the script starts {name_of(path)} otherwise, and its value is used" for path in result.edited
                ]
                notes += [
                    f"{name_of(path)} starts anew, since it would point past a smaller table"
                    for path in result.out_of_range
                ]
            if result.overruled:
                announce(
                    f"{listed(list(map(name_of, result.overruled)))}: the saved values are used, although the script"
                    " starts them otherwise, as it may by chance."
                )
            if attributes["sampled"]:
                announce(f"Only a sample of {listed(attributes['sampled'])} was followed: the model holds too much.")

    def _drop_lost_metrics(self, attributes: AttributesState) -> list[Path]:
        """Lightning must not compute a metric that is empty. Returns those that it was about to reset anyway."""
        if (logged := self._snapshot.parts.get("logged values")) is None:
            return []
        lost = [path for path, change in attributes["changes"].items() if change.kind is Kind.LOST]
        dropped = self._parts.logged_values.drop_metrics(logged, lost, self._snapshot.place)
        self.has_lost_metrics = not all(dropped.values())
        return [path for path, is_done in dropped.items() if is_done]

    def _drop_from_builds(self, dropped: set[Path], edited: list[Path]) -> None:
        """A loader's hook is called again with the attributes that it saw, which must not bring old values back."""
        data = cast("DataState", self._snapshot.parts["data"])
        paths = dropped | {path[:length] for path in edited for length in range(2, len(path) + 1)}
        for build in filter(None, (data["train"]["build"], data["validation"]["build"])):
            build["changes"] = {path: change for path, change in build["changes"].items() if path not in paths}


def announce_reseeded(script: ScriptComparison) -> None:
    if script.reseeded:
        announce(
            "This branch draws other random numbers than the run would have, since the script starts these generators"
            f" otherwise: {listed(script.reseeded)}."
        )
