"""The loaders that the loops of a ``fit`` hold, and the fetcher that reads the training ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, TypedDict, cast

from .host import Host

if TYPE_CHECKING:
    from pytorch_lightning.loops.evaluation_loop import _EvaluationLoop
    from pytorch_lightning.loops.fetchers import _DataFetcher
    from pytorch_lightning.loops.fit_loop import _FitLoop
    from pytorch_lightning.utilities.combined_loader import CombinedLoader, _ModeIterator

Stage = Literal["train", "validation"]
STAGES: tuple[Stage, ...] = ("train", "validation")
_RELOADED = {"train": "_last_train_dl_reload_epoch", "validation": "_last_val_dl_reload_epoch"}


class FetchPosition(TypedDict):
    used: int
    fetched: int
    started_over: list[bool]


def loader_states_in(checkpoint: Mapping[str, object]) -> list[object]:
    """One for each stateful training loader."""
    loops = cast("dict[str, dict[str, dict[str, list[object]]]]", checkpoint.get("loops", {}))
    return loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])


class Loaders:
    def __init__(self, host: Host) -> None:
        self._host, self._trainer, self._fit_loop = host, host.trainer, host.loops.fit_loop
        self._loops: dict[Stage, _FitLoop | _EvaluationLoop] = {
            "train": self._fit_loop,
            "validation": self._fit_loop.epoch_loop.val_loop,
        }

    def of(self, stage: Stage) -> list[Iterable[object]]:
        combined = self._loops[stage]._combined_loader
        return [] if combined is None else combined.flattened

    def stage_of(self, owner: object) -> Stage | None:
        """Of a loop, or of its ``CombinedLoader``."""
        stages = (stage for stage, loop in self._loops.items() if owner is loop or owner is loop._combined_loader)
        return next(stages, None)

    def _combined(self, stage: Stage) -> "CombinedLoader":
        return cast("CombinedLoader", self._loops[stage]._combined_loader)

    @contextmanager
    def replaced(self, stage: Stage, stand_ins: Iterable[Iterable[object]]) -> Iterator[None]:
        combined = self._combined(stage)
        loaders, combined._flattened = combined._flattened, list(stand_ins)
        try:
            yield
        finally:
            combined._flattened = loaders

    # Asking the user's hook for them

    def are_built(self, stage: Stage) -> bool:
        return self._loops[stage]._combined_loader is not None

    def are_stale(self, stage: Stage) -> bool:
        every = self._host.epochs_between_reloads
        return bool(every and self._trainer.current_epoch - self.reloaded_in(stage) >= every)

    def reloaded_in(self, stage: Stage) -> float:
        return cast(float, getattr(self._loops[stage], _RELOADED[stage]))

    def set_reloaded_in(self, stage: Stage, epoch: float) -> None:
        setattr(self._loops[stage], _RELOADED[stage], epoch)

    def drop(self, stage: Stage) -> None:
        self._loops[stage]._combined_loader = None

    def build(self, stage: Stage) -> None:
        self._trainer.validating = stage == "validation"
        self._trainer.training = stage == "train"
        self._loops[stage].setup_data()
        self._trainer.training = True

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        epochs = self._fit_loop.epoch_progress.current
        now = epochs.state_dict()
        epochs.load_state_dict(dict.fromkeys(now, epoch))
        try:
            yield
        finally:
            epochs.load_state_dict(now)

    # The pass over the training data

    @property
    def _fetcher(self) -> "_DataFetcher":
        return cast("_DataFetcher", self._fit_loop._data_fetcher)

    @property
    def _modes(self) -> "_ModeIterator":
        return cast("_ModeIterator", self._fetcher.combined_loader._iterator)

    @property
    def is_length_unknown(self) -> bool:
        return float("inf") in (self._combined("train").limits or ())

    @property
    def unused_batches(self) -> int:
        """Fetched, and not trained on. A step that fetches for itself leaves none."""
        trained = self._host.loops.batch_trackers.current.processed
        return self._fetcher.fetched - trained if hasattr(self._fetcher, "prefetch_batches") else 0

    def position(self) -> FetchPosition:
        used, started_over = self._modes._idx - self.unused_batches, list(getattr(self._modes, "_consumed", []))
        return FetchPosition(used=used, fetched=self._fetcher.fetched, started_over=started_over)

    def take_saved_states(self) -> list[object]:
        """Lightning would load them as the pass begins."""
        states: list[object] = list(self._fit_loop._combined_loader_states_to_load)
        self._fit_loop._combined_loader_states_to_load = []
        return states

    def tell_samplers_the_epoch(self) -> None:
        for loader in self.of("train"):
            self._host.lightning.fabric.utilities.data._set_sampler_epoch(loader, self._trainer.current_epoch)

    def set_batches_done(self, count: int) -> None:
        batches = self._host.loops.batch_trackers.current
        batches.load_state_dict(dict.fromkeys(batches.state_dict(), count))

    def start_over(self) -> None:
        if self._fit_loop._data_fetcher is not None:
            iter(self._fetcher)

    def continue_at(self, position: FetchPosition, are_same_loaders: bool) -> None:
        fetcher = self._fetcher
        iter(fetcher)
        is_prefetching = hasattr(fetcher, "prefetch_batches")
        fetcher.fetched += self._host.loops.batches_begun if is_prefetching else position["fetched"]
        fetcher.done |= fetcher.length is not None and fetcher.fetched >= fetcher.length
        self._modes._idx += position["used"]
        if are_same_loaders and position["started_over"] and hasattr(self._modes, "_consumed"):
            self._modes._consumed = position["started_over"]
