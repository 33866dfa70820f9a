"""Knows where in its loops a ``fit`` is, and takes its snapshots."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...state import stored
from ...state.component import Place, SaveRequest, noting_errors
from ...state.data.passes import kind_of
from ...state.generators import undisturbed
from ...state.objects.attribute_values import MAX_ATTRIBUTE_BYTES
from ...state.snapshot import Bookmark, Snapshot
from ..internals.loaders import loader_states_in
from ..run import Run
from .components import Components

_ORDINARY_BYTES = 950_000


class Follower:
    """A stop can cut short a validation or the start of a loader. It then counts as a stop just before them."""

    def __init__(self, run: Run) -> None:
        self._host, self._trainer = run.host, run.trainer
        self.parts = Components(run)
        self.has_baseline = False
        self._bookmark: Bookmark | None = None
        self._notes: list[str] = []

    def before_loading(self) -> None:
        """In every ``fit``: after ``setup``, and before Lightning loads a checkpoint, if there is one."""

    def leave_unfinished(self) -> None:
        """At the very end of a ``fit`` that was stopped or has failed."""

    @property
    def can_take_back_validation(self) -> bool:
        """Whether a snapshot from before the running validation can still be made."""
        return True

    def take_baseline(self) -> None:
        """After ``on_train_start``, which a resume calls too."""
        self.has_baseline = True
        with noting_errors("the state at the start could not be read", self._notes):
            self.parts.take_baselines()

    @contextmanager
    def before(self, place: Place) -> Iterator[None]:
        """An exception leaves the bookmark where it is."""
        # Epochs can be as short as a step, so their start must cost next to nothing.
        at_risk = {"epoch": ["loops"], "loaders": ["data", "random generators"]}.get(place, list(self.parts.all))
        is_reloading = place == "epoch" and self._host.epochs_between_reloads
        self._bookmark = Bookmark(self.parts.all, place, self.parts.all if is_reloading else at_risk)
        yield
        self._bookmark = None

    def place(self, hook: str | None = None) -> Place:
        if self._bookmark is not None:
            is_over = self._bookmark.place == "validation" and hook == "on_validation_end"
            return "validation end" if is_over else self._bookmark.place
        return self._host.loops.open_end or "batch"

    def pack(self, checkpoint: Mapping[str, object], saving: SaveRequest, hook: str | None) -> stored.RankState:
        packed = self._pack(checkpoint, saving, hook)
        return stored.RankState(whole=packed, public=packed if saving.is_ordinary else None)

    def _pack(self, checkpoint: Mapping[str, object], saving: SaveRequest, hook: str | None) -> stored.Packed:
        """This rank's snapshot, for a checkpoint that Lightning has just put together."""
        place = self.place(hook)
        is_cut_short = self._bookmark is not None and self._bookmark.place == place
        bookmark = (
            self._bookmark
            if is_cut_short and self._bookmark
            else Bookmark(self.parts.all, place, ["random generators"])
        )
        allowance = max(_ORDINARY_BYTES, _size(checkpoint["state_dict"]) / 110 / self._trainer.world_size)
        states = self._loader_states(checkpoint)
        saving = replace(saving, loader_states=states, has_loader_states=bool(states) and self._trainer.is_global_zero)
        with undisturbed():
            for limit in (allowance, allowance / 4, 1000) if saving.is_ordinary else (MAX_ATTRIBUTE_BYTES,):
                attempt = replace(saving, limit=limit, is_cut_short=is_cut_short, notes=[*self._notes, *saving.notes])
                with noting_errors("the run's state could not be saved", attempt.notes):
                    packed = stored.pack(bookmark.snapshot(attempt))
                    if not saving.is_ordinary or packed["state"].numel() <= allowance:
                        return packed
                    attempt.notes.append("the run's state is too large for an ordinary checkpoint")
        return stored.pack(Snapshot(place, {}, attempt.notes[-1:]))

    def _loader_states(self, checkpoint: Mapping[str, object]) -> dict[int, object]:
        stateful = (each for each in self.parts.data.loaders.of("train") if kind_of(each) == "stateful")
        return dict(zip(map(id, stateful), loader_states_in(checkpoint), strict=False))


def _size(weights: object) -> int:
    values = weights.values() if isinstance(weights, Mapping) else ()
    return sum(value.nbytes for value in values if type(value) is torch.Tensor and value.layout == torch.strided)
