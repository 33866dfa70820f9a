"""The attributes of the module, its submodules, the callbacks, the data module and the user's own optimizers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import torch

from ...state.changes import Changes, Kind, Outline, Path
from ...state.comparison import ScriptComparison
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.objects.baseline import Baseline
from ...state.objects.edits import Edits, Starts, outlines_now, starts_of
from ...state.objects.kept_scan import KeptScan
from ...state.objects.public import public_changes, public_starts
from ...state.objects.recording import MAX_ATTRIBUTE_BYTES, Limits, unsaved
from ...state.objects.restoring import Restorer
from ...state.objects.scan import Scan
from ...state.objects.tracker import ObjectTracker
from ...state.objects.walk import name_of
from ...state.values import DeviceMove

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_OWN_FILES = Limits(attribute=MAX_ATTRIBUTE_BYTES, total=16 * MAX_ATTRIBUTE_BYTES, are_metrics_exempt=True)


class AttributesState(TypedDict):
    changes: Changes
    starts: Starts
    generator_starts: dict[Path, int] | None
    """None in older formats, as the next."""
    device: str | None
    """The kind that the module was on."""
    sampled: list[str]
    """The attributes that were too many to be read whole."""


class Reconciled(NamedTuple):
    state: AttributesState
    edited: list[Path]
    overruled: list[Path]
    out_of_range: list[Path]


class _FrozenAttributes:
    def __init__(self, attributes: "Attributes", tracker: ObjectTracker) -> None:
        self._attributes, self._tracker, self._kept = attributes, tracker, KeptScan(tracker.scan())

    def is_intact(self) -> bool:
        return self._kept.is_whole(self._tracker.value_at)

    def __call__(self, saving: SaveRequest) -> AttributesState:
        # The rest of the file is of now. What a cut validation has changed there is taken back.
        now = self._tracker.scan()
        return self._attributes.state_of(self._kept.thawed(now), saving, later=now if saving.is_cut_short else None)


class Attributes(Component):
    def __init__(self, trainer: "Trainer", tracker: ObjectTracker, restorer: Restorer) -> None:
        self._trainer, self._tracker, self._restorer = trainer, tracker, restorer
        self._changed_by_sanity_check: tuple[Baseline, list[Path]] | None = None
        self.lost: set[Path] = set()
        """What the last loading could not restore."""

    @contextmanager
    def sanity_check(self) -> Iterator[None]:
        """A resume may skip it, so what it changes has to be saved."""
        self._tracker.take_baseline(takes_over=False)
        yield
        scan = self._tracker.scan()
        changed = [path for path in self._tracker.changed_paths(scan) if path not in scan.clocks]
        self._changed_by_sanity_check = self._tracker.baseline, changed

    def take_baseline(self) -> None:
        earlier, self._changed_by_sanity_check = self._changed_by_sanity_check, None
        self._tracker.take_baseline()
        if earlier is not None:
            self._tracker.baseline.count_as_changed(*earlier)

    # Saving

    def freeze(self, place: Place) -> Frozen:
        return _FrozenAttributes(self, self._tracker)

    def state_dict(self, place: Place, saving: SaveRequest) -> AttributesState:
        return self.state_of(self._tracker.scan(), saving, later=None)

    def state_of(self, scan: Scan, saving: SaveRequest, later: Scan | None) -> AttributesState:
        tracker = self._tracker
        limits = Limits(attribute=saving.limit, total=4 * saving.limit) if saving.is_ordinary else _OWN_FILES
        changes = tracker.changes(limits, scan, later)
        return AttributesState(
            changes=changes | unsaved(scan, tracker.baseline, changes, tracker.value_at),
            starts=starts_of(changes, tracker),
            generator_starts=tracker.baseline.generator_starts(),
            device=self._trainer.strategy.root_device.type,
            sampled=tracker.baseline.sampled_names(),
        )

    def public_state(self, state: object) -> AttributesState:
        public = cast("AttributesState", state).copy()
        public["changes"] = public_changes(public["changes"])
        public["starts"] = public_starts(public["starts"], public["changes"])
        return public

    # Restoring

    def outlines_before_loading(self, saved: AttributesState) -> dict[Path, Outline]:
        return outlines_now(saved["starts"], self._tracker.value_at)

    def reconcile(
        self,
        saved: AttributesState,
        script: ScriptComparison,
        before_loading: dict[Path, Outline],
        about_to_be_reset: Collection[Path],
    ) -> Reconciled:
        """Right after the baseline: takes out of the saved state all that the new script starts otherwise."""
        tracker, module = self._tracker, self._trainer.lightning_module
        edits = Edits(tracker, script, before_loading, lambda: (*module.parameters(), *module.buffers()))
        changes = edits.applied_to(saved["changes"], saved["starts"])
        left = script.generators_to_leave(changes, saved["generator_starts"], tracker.baseline)
        script.note_reseeded(name_of(path) for path, is_used in left.items() if is_used)
        owners = {path[:-1] for path in left}
        state = saved.copy()
        state["changes"] = {
            path: change
            for path, change in changes.items()
            if path not in left
            and not (change.kind is Kind.STAMP and path[:-1] in owners)
            and (script.is_continuation or change.kind is not Kind.UNCHANGED)
            and not any(path[: len(each)] == each for each in about_to_be_reset)
        }
        if script.is_continuation:
            tracker.baseline.carry_on(saved["generator_starts"] or {})
        device: torch.device = self._trainer.strategy.root_device
        if saved["device"] != device.type:
            self._restorer.follow_module(DeviceMove(source=saved["device"] or "", target=device))
        return Reconciled(state, edits.edited, edits.overruled, edits.out_of_range)

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        self.lost = self._restorer.restore(cast("AttributesState", state)["changes"], notes)

    def late_notes(self) -> Iterator[str]:
        return self._restorer.late_notes()

    def gradient_notes(self) -> Iterator[str]:
        return self._restorer.gradient_notes()
