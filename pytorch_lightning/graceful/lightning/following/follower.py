"""Knows where in its loops a ``fit`` is, and takes its snapshots."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...base.log import note_swallowed, swallowing
from ...state import stored
from ...state.component import Place, SaveRequest, noting_errors
from ...state.data.passes import kind_of
from ...state.generators import undisturbed
from ...state.objects.recording import MAX_ATTRIBUTE_BYTES
from ...state.snapshot import Bookmark, Snapshot
from ..internals.averaging import has_weight_averaging
from ..internals.loaders import loader_states_in
from ..run import Run
from .components import Components
from .data import may_save_by_itself
from .weight_sample import WeightSample

_ORDINARY_BYTES = 950_000


class Follower:
    """A stop can cut short a validation or the start of a loader. It then counts as a stop just before them."""

    def __init__(self, run: Run, *, is_exact: bool) -> None:
        self._run, self._host, self._trainer = run, run.host, run.trainer
        self.is_exact = is_exact
        """If not, the loops are not ours to read or to enter: snapshots are empty, and Lightning resumes by itself."""
        self.parts = Components(run)
        self.has_baseline = False
        self._bookmark: Bookmark | None = None
        self._weights: WeightSample | None = None
        self._notes: list[str] = []
        self._place: Place | None = None

    def before_loading(self) -> None:
        """In every ``fit``: after ``setup``, and before Lightning loads a checkpoint, if there is one."""
        with swallowing("read the random generators"):
            self.parts.generators.note_starts()

    def leave_unfinished(self) -> None:
        """At the very end of a ``fit`` that was stopped or has failed.

        Another ``fit`` of the same objects must not take what this one has changed in them for the script's edits.
        """
        if self.has_baseline:
            with swallowing("hand over the baselines"):
                for tracker in (self.parts.tracker, *(each.tracker for each in self.parts.data.followed())):
                    tracker.hand_over()

    @property
    def can_take_back_validation(self) -> bool:
        """Whether a snapshot from before the running validation can still be made."""
        try:
            is_swapped = self._weights is not None and self._weights.has_changed()
            return self._bookmark is None or (not is_swapped and self._bookmark.is_intact())
        except Exception as error:
            note_swallowed(error, "tell whether the validation can be taken back")
            return False

    def take_baseline(self) -> None:
        """After ``on_train_start``, which a resume calls too."""
        self.has_baseline = True
        if self.is_exact:
            with noting_errors("the state at the start could not be read", self._notes):
                self.parts.take_baselines()

    @contextmanager
    def before(self, place: Place) -> Iterator[None]:
        """An exception leaves the bookmark where it is."""
        self._bookmark = Bookmark(self.parts.all, place, self._at_risk(place)) if self.is_exact else None
        if place == "validation" and may_save_by_itself(self._run) and not has_weight_averaging(self._host):
            with swallowing("take a sample of the weights"):
                self._weights = WeightSample(self._trainer)
        yield
        self._bookmark = self._weights = None

    def _at_risk(self, place: Place) -> list[str]:
        """Epochs can be as short as a step, so their start must cost next to nothing."""
        if not may_save_by_itself(self._run):
            return ["loops", "random generators"]
        if place == "epoch" and not self._host.epochs_between_reloads:
            return ["loops"]
        return ["data", "random generators"] if place == "loaders" else list(self.parts.all)

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """For a run that has been taken back to ``place``."""
        self._place = place
        try:
            yield
        finally:
            self._place = None

    def place(self, hook: str | None = None) -> Place:
        if self._place is not None:
            return self._place
        if self._bookmark is not None:
            is_over = self._bookmark.place == "validation" and hook == "on_validation_end"
            return "validation end" if is_over else self._bookmark.place
        return self._host.loops.open_end or "batch"

    def pack(self, checkpoint: Mapping[str, object], saving: SaveRequest, hook: str | None) -> stored.RankState:
        """This rank's snapshot, for a checkpoint that Lightning has just put together."""
        if not self.is_exact:
            return _without_state("batch", ["it was saved on a Lightning for which exact resume was off"], saving)
        place, bookmark = self.place(hook), self._bookmark
        is_cut_short = bookmark is not None and bookmark.place == place
        if bookmark is None or not is_cut_short:
            bookmark = Bookmark(self.parts.all, place, ["random generators"])
        allowance = max(_ORDINARY_BYTES, _size(checkpoint["state_dict"]) / 110 / self._trainer.world_size)
        states = self._loader_states(checkpoint)
        saving = replace(
            saving,
            limit=allowance if saving.is_ordinary else MAX_ATTRIBUTE_BYTES,
            loader_states=states,
            has_loader_states=bool(states) and self._trainer.is_global_zero,
            is_cut_short=is_cut_short,
            notes=[*self._notes, *saving.notes],
        )
        with undisturbed(), noting_errors("the run's state could not be saved", saving.notes):
            if is_cut_short and self._weights is not None and self._weights.has_changed():
                saving.notes.append("it was saved while a hook had put other weights in for a validation")
            snapshot = bookmark.snapshot(saving)
            public = self._pack_public(snapshot, allowance) if saving.is_ordinary else None
            return stored.RankState(whole=stored.pack(snapshot), public=public)
        return _without_state(place, saving.notes[-1:], saving)

    def _pack_public(self, snapshot: Snapshot, allowance: float) -> stored.Packed:
        packed = stored.pack(snapshot.public(self.parts.all))
        if packed["state"].numel() <= allowance:
            return packed
        return stored.pack(Snapshot(snapshot.place, {}, ["the run's state is too large for an ordinary checkpoint"]))

    def _loader_states(self, checkpoint: Mapping[str, object]) -> dict[int, object]:
        stateful = (each for each in self.parts.data.loaders.of("train") if kind_of(each) == "stateful")
        return dict(zip(map(id, stateful), loader_states_in(checkpoint), strict=False))


def _without_state(place: Place, reasons: list[str], saving: SaveRequest) -> stored.RankState:
    empty = stored.pack(Snapshot(place, {}, reasons))
    return stored.RankState(whole=empty, public=empty if saving.is_ordinary else None)


def _size(weights: object) -> int:
    values = weights.values() if isinstance(weights, Mapping) else ()
    return sum(value.nbytes for value in values if type(value) is torch.Tensor and value.layout == torch.strided)
