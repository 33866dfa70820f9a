"""The position of a ``fit`` in all of its training and validation data."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import NamedTuple, TypedDict, TypeVar, cast

from ...base.console import announce
from ...base.shadowing import shadowed
from ...state.changes import Changes, Kind
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.data import adapting
from ...state.data.loaders import FollowedLoader, LoaderState
from ...state.data.passes import LoaderKind, Pass, kind_of
from ...state.generators import undisturbed
from ...state.objects.public import public_changes
from ...state.objects.recording import Limits
from ...state.objects.restoring import Restorer
from ...state.objects.tracker import ObjectTracker, global_changes
from ..internals.loaders import STAGES, FetchPosition, Loaders, Stage
from ..internals.scopes import data_scope, users_packages
from ..run import Run

T = TypeVar("T")
_BUILD_LIMITS = Limits(attribute=1_000_000, total=2_000_000)


class _Build(TypedDict):
    """When ``train_dataloader`` or ``val_dataloader`` was last called, and what it found."""

    epoch: int
    changes: Changes


class _StageState(TypedDict):
    loaders: list[LoaderState]
    build: _Build | None
    reloaded: float


class DataState(TypedDict):
    train: _StageState
    validation: _StageState
    position: FetchPosition | None
    """None between two epochs' batches."""
    epoch_length: int | None


class Offset(NamedTuple):
    """A number that suggests that the script has advanced a loader by itself."""

    name: str
    is_in_loader: bool


class FittedData(NamedTuple):
    """A saved state, as far as it fits today's loaders."""

    state: DataState
    states_in_file: list[object]
    """Those of the stateful loaders, from Lightning's part of the checkpoint."""
    offsets: dict[int, Offset]
    """By the id of a ``FollowedLoader``."""


def may_save_by_itself(run: Run) -> bool:
    """Otherwise only the user's own hooks save, from which no resume is exact."""
    settings = run.settings
    is_asked_to = settings.autosave is not None or settings.auto_resume or settings.resume is not None
    return bool(run.trainer.checkpoint_callbacks) or is_asked_to or "SLURM_JOB_ID" in os.environ


class Data(Component):
    is_of_one_rank = False

    def __init__(self, run: Run, model: ObjectTracker, restorer: Restorer) -> None:
        self._run, self._trainer, self._loops, self._model = run, run.trainer, run.host.loops, model
        self._restorer = restorer
        self.loaders = Loaders(run.host)
        self._followed: dict[Stage, list[FollowedLoader]] = {"train": [], "validation": []}
        self._builds: dict[Stage, _Build] = {}
        self._epoch_length: int | None = None
        self._epochs_to_check = 0
        self._awaited: DataState | None = None
        """What a resume is about to load. Until then, starting a loader would load samples that were used already."""
        self._is_resumed = False

    # Following

    def all_loaders(self) -> list[Iterable[object]]:
        return [loader for stage in STAGES for loader in self.loaders.of(stage)]

    def followed(self) -> list[FollowedLoader]:
        return [*self._followed["train"], *self._followed["validation"]]

    def opening(self) -> Pass | None:
        return next((each.source.opening for each in self.followed() if each.source.opening is not None), None)

    def follow(self, stage: Stage) -> list[FollowedLoader]:
        loaders = self.loaders.of(stage)
        if list(map(id, loaders)) != [id(followed.loader) for followed in self._followed[stage]]:
            for old in self._followed[stage]:  # a reloaded loader may have the same dataset
                old.tracker.hand_over()
            self._followed[stage] = [self._stand_in(loader, stage) for loader in loaders]
        return self._followed[stage]

    def _stand_in(self, loader: Iterable[object], stage: Stage) -> FollowedLoader:
        # Lightning asks only the training loaders for their state.
        kind: LoaderKind = "replayed" if stage == "validation" and kind_of(loader) == "stateful" else kind_of(loader)
        lightning = self._run.lightning
        scope = partial(data_scope, lightning, users_packages(self._trainer, lightning), is_stateful=kind == "stateful")
        return FollowedLoader(loader, kind, scope, follows_workers=self._is_resumed or may_save_by_itself(self._run))

    def iterate(self, combined: object, iterate: Callable[[], T], is_resume_next: bool) -> T:
        """Run ``iter(combined)`` with our stand-ins in the place of the user's loaders."""
        if (stage := self.loaders.stage_of(combined)) is None:
            return iterate()
        followed, is_training = self.follow(stage), stage == "train"
        for each in followed:
            has_length = hasattr(getattr(each.loader, "dataset", each.loader), "__len__")
            each.is_dormant = is_training and self._awaited is not None and is_resume_next
            each.source.has_siblings = is_training and len(followed) > 1
            each.source.lookahead = int(is_training and (self.loaders.is_length_unknown or not has_length))
            each.begin_epoch()
        with self.loaders.replaced(stage, followed):
            return iterate()

    def set_up(self, loop: object, set_up: Callable[[], None]) -> None:
        """Wraps Lightning's call of the hook that gives the loaders."""
        stage = self.loaders.stage_of(loop)
        if stage is None or (self.loaders.are_built(stage) and not self.loaders.are_stale(stage)):
            return set_up()
        self._build(stage, set_up)
        # Now, since Lightning tells a validation's sampler the epoch first, which would pass for the script's choice.
        self.follow(stage)
        return None

    def _build(self, stage: Stage, set_up: Callable[[], None]) -> None:
        if self._awaited is not None and (build := self._awaited[stage]["build"]) is not None:
            self._builds[stage] = build
            with undisturbed(), self.loaders.as_in_epoch(build["epoch"]):
                self._restorer.put_back(
                    {path: each for path, each in build["changes"].items() if each.kind is Kind.GLOBAL}
                )
                return set_up()
        is_reloaded = self._model.baseline.values and self._run.host.epochs_between_reloads
        changes = self._model.changes(_BUILD_LIMITS) if is_reloaded else {}
        self._builds[stage] = _Build(epoch=self._trainer.current_epoch, changes=global_changes() | changes)
        return set_up()

    def end_epoch(self) -> Iterator[str]:
        """A loader's own state can go on acting after the pass that it was for."""
        length, before = self._loops.batches_begun, self._epoch_length
        is_checked, self._epochs_to_check = self._epochs_to_check > 0, max(0, self._epochs_to_check - 1)
        if self._loops.is_cut_short or length == self._epoch_length:
            return
        self._epoch_length = length
        if is_checked and before is not None and length < min(before, self._loops.epoch_length):
            self._epochs_to_check = 0
            yield f"epoch {self._trainer.current_epoch} had {length} batches, where an earlier one had {before}"

    # Saving

    def ask_for_states(self, ask: Callable[[], T]) -> T:
        with ExitStack() as undo:
            for current in filter(None, (each.current_pass() for each in self._followed["train"])):
                if current.loaded_state is not None and hasattr(current.loader, "__dict__"):
                    undo.enter_context(shadowed(current.loader, "state_dict", partial(deepcopy, current.loaded_state)))
            return ask()

    def training_passes(self) -> list[Pass]:
        return list(filter(None, (each.current_pass() for each in self._followed["train"])))

    def undo_failed_fetch(self) -> None:
        for current in self.training_passes():
            current.undo_failed_fetch()

    def latest_indices(self, stage: Stage) -> list[object]:
        """Of the batch that has failed to load, or else was served last, for each loader of map-style data."""
        passes = list(filter(None, (each.current_pass() for each in self._followed[stage])))
        passes = [each for each in passes if each.has_failed] or passes
        return [indices for each in passes if (indices := each.latest_indices()) is not None]

    def freeze(self, place: Place) -> Frozen:
        """Within an epoch, the training data does not move between this and the save."""
        is_within_epoch = place not in ("epoch", "loaders", "epoch end") and not self._loops.has_done_last_batch
        train = self.follow("train")
        for current in filter(None, (each.current_pass() for each in train)):
            current.forget_used(self.loaders.unused_batches if is_within_epoch else 0)
        between = {
            stage: [each.freeze_between_passes() for each in self.follow(stage)] for stage in STAGES[is_within_epoch:]
        }
        builds = dict(self._builds)
        reloaded = {stage: self.loaders.reloaded_in(stage) for stage in STAGES}

        def finish(saving: SaveRequest) -> DataState:
            position, loaders = None, {stage: [each(saving) for each in between[stage]] for stage in between}
            if is_within_epoch:
                position = self.loaders.position()
                loaders["train"] = [each.state_within_pass(position["used"], saving) for each in train]
            train_state, validation_state = (
                _StageState(
                    loaders=loaders[stage],
                    build=builds.get(stage) if loaders[stage] else None,
                    reloaded=reloaded[stage],
                )
                for stage in STAGES
            )
            return DataState(
                train=train_state,
                validation=validation_state,
                position=position,
                epoch_length=self._epoch_length,
            )

        return finish

    def public_state(self, state: object) -> DataState:
        public = cast("DataState", state).copy()
        for stage in STAGES:
            saved = public[stage]
            build = saved["build"] and _Build(
                epoch=saved["build"]["epoch"], changes=public_changes(saved["build"]["changes"])
            )
            public[stage] = _StageState(
                loaders=list(map(adapting.public, saved["loaders"])), build=build, reloaded=saved["reloaded"]
            )
        return public

    # Restoring

    def await_resume(self, saved: DataState | None) -> None:
        """None where Lightning's own resume takes over after all."""
        self._awaited, self._is_resumed = saved, saved is not None

    def rebuild(self, saved: DataState) -> None:
        """Give each loop the loaders that it had, before any hook gets to see them."""
        for stage in STAGES:
            build = saved[stage]["build"]
            is_reloaded = bool(self._run.host.epochs_between_reloads)
            had_state = is_reloaded and build is not None and any(path[0] for path in build["changes"])
            # Building has collectives, and a rank without a state of its own has no changes.
            is_stale = any(self._run.host.all_gather(had_state)) if is_reloaded else False
            if is_stale or (build is None and stage == "validation"):
                self.loaders.drop(stage)
            is_wanted = stage == "train" or self._trainer.enable_validation
            if build is not None and is_wanted and not self.loaders.are_built(stage):
                if had_state:
                    self._restorer.restore(build["changes"], [])
                self.loaders.build(stage)
            self.loaders.set_reloaded_in(stage, saved[stage]["reloaded"])

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        """Prepare the loaders, so that the next ``iter`` of each continues where the saved run was."""
        fitted, self._awaited = cast("FittedData", state), None
        saved = fitted.state
        self._epoch_length, self._epochs_to_check = saved["epoch_length"], 0
        pairs = []
        for stage in STAGES:
            followed = self.follow(stage)
            stateful = (each for each in followed if each.source.kind == "stateful")
            in_file = dict(zip(map(id, stateful), fitted.states_in_file, strict=False))
            for each, loader_state in zip(followed, saved[stage]["loaders"], strict=False):
                each.restore(loader_state, in_file.get(id(each)), notes, self._watch_replay)
                pairs.append((each, loader_state))
                if each.has_loaded_own_state:
                    self._epochs_to_check = 2
        if saved["position"] is not None:
            self.loaders.continue_at(saved["position"], are_same_loaders=bool(saved["train"]["loaders"]))
        for each, loader_state in pairs:
            name = type(getattr(each.loader, "dataset", each.loader)).__name__
            offset = fitted.offsets.get(id(each))
            if not each.begins_elsewhere:
                each.restorer.restore(loader_state["changes"], notes)
                if offset is not None and offset.is_in_loader:  # so it was no offset after all
                    notes.append(f"{offset.name} is not what it was, so this counts as other data")
            elif offset is not None:
                announce(f"The loader of {name} goes on by itself, from {offset.name}, so none of it is skipped.")
            else:
                notes.append(f"{name} begins with other batches than it did, so none is skipped")

    def _watch_replay(self, numbers: range) -> Iterator[int]:
        from tqdm.auto import tqdm  # late, to keep activation short

        bar = self._trainer.progress_bar_callback
        is_shown = bool(numbers) and self._trainer.is_global_zero and getattr(bar, "is_enabled", bar is not None)
        with tqdm(numbers, desc="Replaying to the stop", unit="batch", disable=not is_shown) as shown:
            for number in shown:
                self._run.safe_points.stop_if_alone()
                self._run.note_progress()
                yield number

    def late_notes(self, stage: Stage = "train") -> Iterator[str]:
        """Once these loaders have given a batch."""
        for each in self._followed[stage]:
            yield from each.late_notes()
