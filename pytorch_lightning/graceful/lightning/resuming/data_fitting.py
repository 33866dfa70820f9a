"""Fits the saved state of the data to the loaders that the new script gives."""

import zlib
from collections.abc import Mapping

from ...base.console import announce
from ...state.changes import without_keys
from ...state.comparison import ScriptComparison
from ...state.data import adapting
from ...state.data.contents import Differences
from ...state.data.loaders import FollowedLoader, LoaderState
from ...state.generators import global_states
from ...state.objects.walk import name_of
from ...state.values import dumps
from ..following.data import Data, DataState, FittedData, Offset
from ..internals.host import Host
from ..internals.loaders import STAGES, FetchPosition, Stage
from .reconciling import listed


class DataFitting:
    def __init__(self, host: Host, data: Data, checkpoint: Mapping[str, object]) -> None:
        self._trainer, self._loops, self._data = host.trainer, host.loops, data
        self._states_in_file: list[object] = []
        self._offsets: dict[int, Offset] = {}
        saved = checkpoint.get(type(host.datamodule).__qualname__)
        items = saved.items() if isinstance(saved, Mapping) else []
        self._datamodule_counts = {value: f"the data module's {key!r}" for key, value in items if type(value) is int}
        # From the script's generators, before any saved state is loaded into them.
        self._own_seed = zlib.crc32(dumps(global_states()))

    def take_states_in_file(self) -> None:
        self._states_in_file = self._data.loaders.take_saved_states()

    def fit(self, saved: DataState, script: ScriptComparison, world_size_before: int, notes: list[str]) -> FittedData:
        """It changes ``saved``."""
        for stage in STAGES:
            position = saved["position"] if stage == "train" else None
            # Loaders that are about to be replaced mean nothing, and other data is what a new phase of training is for.
            is_new_phase = script.is_from_finished_run and saved["position"] is None
            is_silent = is_new_phase or (position is None and self._data.loaders.are_stale(stage))
            found: list[str] = []
            states = self._fit_stage(
                stage, saved[stage]["loaders"], position, script, world_size_before, found, is_silent=is_silent
            )
            saved[stage]["loaders"] = states
            if not is_silent:
                notes += found
        states_in_file, self._states_in_file = self._states_in_file, []
        return FittedData(saved, states_in_file, self._offsets)

    def _fit_stage(
        self,
        stage: Stage,
        states: list[LoaderState],
        position: FetchPosition | None,
        script: ScriptComparison,
        world_size_before: int,
        notes: list[str],
        *,
        is_silent: bool,
    ) -> list[LoaderState]:
        followed, world_size = self._data.follow(stage), self._trainer.world_size
        if states and len(states) != len(followed):
            notes.append(f"the number of {stage} loaders was {len(states)} and is now {len(followed)}")
            states = []
        pairs, shapes, others = [], dict[str, str](), []
        for loader, state in zip(followed, states, strict=False):
            amounts = self._amounts_used(state) if position is not None else set()
            contents, shape = loader.compare_contents(state, script, amounts), loader.differences(state)
            if self._has_own_offset(loader, contents, amounts) and not contents.other:
                shape.pop("number of batches", None)  # it may count only what is left
            if contents.offsets and "number of batches" not in shape:
                shape.pop("dataset length", None)
            shapes |= shape
            others += [f"{name_of(path)} is not what it was, so this counts as other data" for path in contents.other]
            if contents.other or contents.offsets or shape.keys() & adapting.DATA_SETTINGS:
                state = adapting.for_other_data(state)
            elif contents.moved:
                state = adapting.for_moved_data(state, is_silent=is_silent)
                if not is_silent:
                    announce(f"{listed(list(map(name_of, contents.moved)))}: the files are read from their new folder.")
            if state["sampled"] and not is_silent:
                announce(f"Only a sample of {listed(state['sampled'])} was followed: the data holds too much.")
            pairs.append((loader, self._with_scripts_generators(loader, state, script)))
        notes += shapes.values() or others
        has_other_ranks = world_size_before != world_size
        if position is not None and (not pairs or shapes.keys() - adapting.WORKER_SETTINGS or has_other_ranks):
            used = adapting.rescaled(position["used"], pairs[0], world_size_before, world_size) if pairs else 0
            position["used"] = position["fetched"] = used = int(min(used, self._loops.epoch_length - 1))
            self._data.loaders.set_batches_done(used)
        if shapes or has_other_ranks:
            used = 0 if position is None else position["used"]
            return [adapting.approximate(state, loader, used) for loader, state in pairs]
        return [state for _, state in pairs]

    def _amounts_used(self, state: LoaderState) -> set[int]:
        """The numbers by which a script may count what the run has used: batches or samples, of a rank or of all."""
        counts = (state["served"], self._loops.batches_done, self._trainer.global_step)
        sizes, ranks = (1, int(state["shape"]["batch size"] or 1)), (1, self._trainer.world_size)
        return {count * size * many for count in counts for size in sizes for many in ranks} - {0}

    def _has_own_offset(self, loader: FollowedLoader, contents: Differences, amounts: set[int]) -> bool:
        names = [*map(name_of, contents.offsets)]
        names += [name for count, name in self._datamodule_counts.items() if count in amounts]
        if names:
            self._offsets[id(loader)] = Offset(names[0], is_in_loader=bool(contents.offsets))
        return bool(contents.offsets)

    def _with_scripts_generators(
        self, loader: FollowedLoader, state: LoaderState, script: ScriptComparison
    ) -> LoaderState:
        baseline = loader.tracker.baseline
        if script.is_continuation:
            baseline.carry_on(state["generator_starts"] or {})
            return state
        now = {without_keys(path): change for path, change in loader.tracker.generator_states().items()}
        left = script.generators_to_leave(state["changes"], state["generator_starts"], baseline)
        # One that the data makes on first use follows from the data, which is the same.
        own = {path: now[without_keys(path)] for path in left if without_keys(path) in now}
        has_workers = bool(state["shape"]["number of workers"])
        used = [path for path in own if left[path] or has_workers]
        script.note_reseeded(map(name_of, used))
        if not (used or "torch" in script.reseeded):  # which seeds the workers
            return LoaderState(**{**state, "changes": state["changes"] | own})
        seed = zlib.crc32(dumps([change.state for change in own.values()]), self._own_seed)
        return adapting.reseeded(state, own, seed, is_indexed=loader.source.kind == "indexed")
