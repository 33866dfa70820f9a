"""The position of a ``fit`` in all of its training and validation data."""

from collections.abc import Callable, Iterator
from typing import Any

from ..stopping.run import Run
from .loaders import FollowedLoader, Later, Opening, length_of
from .stored import State

_WORKER_SETTINGS = {"number of workers", "persistent_workers"}


class Data:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._fit_loop = run.trainer.fit_loop
        self._val_loop = run.trainer.fit_loop.epoch_loop.val_loop
        self._followed: dict[Any, list[FollowedLoader]] = {self._fit_loop: [], self._val_loop: []}
        self.opening = Opening()
        # Until a resume has put the loaders in their place, starting one would load samples that were used already.
        self.is_dormant = False

    def iterate(self, combined: Any, iterate: Callable[[], Any]) -> Any:
        """Run ``iter(combined)`` with our stand-ins in the place of the user's loaders."""
        loop = next((loop for loop in self._followed if loop._combined_loader is combined), None)
        if loop is None:
            return iterate()
        loaders, followed = combined._flattened, self._loaders(loop)
        for loader in followed:
            loader.is_dormant = self.is_dormant and not self._run.is_tuning
            loader.begin_epoch()
        combined._flattened = followed
        try:
            return iterate()
        finally:
            combined._flattened = loaders

    def _loaders(self, loop: Any) -> list[FollowedLoader]:
        loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
        if [id(loader) for loader in loaders] != [id(followed.loader) for followed in self._followed[loop]]:
            self._followed[loop] = [FollowedLoader(loader, self.opening) for loader in loaders]
            for followed in self._followed[loop]:
                followed.may_run_ahead = loop is self._fit_loop and (len(loaders) > 1 or length_of(followed) is None)
        return self._followed[loop]

    def bookmark(self, is_within_epoch: bool) -> Later:
        """Training data must not move between this and the stop if the bookmark is within an epoch."""
        timeout = self._run.settings.worker_timeout
        train = [loader.bookmark(True, timeout) for loader in self._loaders(self._fit_loop)]
        validation = [loader.bookmark(False, timeout) for loader in self._loaders(self._val_loop)]
        reloaded = [self._fit_loop._last_train_dl_reload_epoch, self._val_loop._last_val_dl_reload_epoch]

        def finish(notes: list[str]) -> State:
            saved = self._save_within_epoch(notes) if is_within_epoch else {"train": [later(notes) for later in train]}
            return saved | {"validation": [later(notes) for later in validation], "reloaded": reloaded}

        return finish

    def _save_within_epoch(self, notes: list[str]) -> State:
        fetcher, modes = self._fit_loop._data_fetcher, self._fit_loop._combined_loader._iterator
        used = modes._idx - (fetcher.length is None and hasattr(fetcher, "prefetch_batches"))
        return {
            "train": [loader.save_within_pass(used, notes) for loader in self._loaders(self._fit_loop)],
            "used": used,
            "fetched": fetcher.fetched,
            "started_over": list(getattr(modes, "_consumed", [])),
        }

    def restore(self, saved: State, world_size: int, notes: list[str]) -> None:
        """Prepare the loaders, so that the next ``iter`` of each continues where the stopped run was."""
        trainer = self._run.trainer
        if saved["validation"] and self._val_loop._combined_loader is None and trainer.enable_validation:
            trainer.validating = True
            self._val_loop.setup_data()
            trainer.training = True
        self._fit_loop._last_train_dl_reload_epoch, self._val_loop._last_val_dl_reload_epoch = saved["reloaded"]
        self.is_dormant = False
        for loop, name in ((self._fit_loop, "train"), (self._val_loop, "validation")):
            loaders = self._loaders(loop)
            is_stale = loop._should_reload_train_dl if name == "train" else loop._should_reload_val_dl
            if is_stale and [state["shape"] for state in saved[name]] != [loader.shape() for loader in loaders]:
                saved[name] = []  # they are about to be replaced, so a difference means nothing
            if saved[name] and len(saved[name]) != len(loaders):
                notes.append(f"the number of {name} loaders was {len(saved[name])} and is now {len(loaders)}")
                saved[name] = []
            changed = {change for pair in zip(loaders, saved[name], strict=False) for change in _changes(*pair, notes)}
            if changed or world_size != trainer.world_size:
                self._approximate(saved, name, changed, world_size)
            for loader, state in zip(loaders, saved[name], strict=False):
                loader.restore(state, notes, self._watch_replay)
        self.restore_generators(saved, notes)

    def _approximate(self, saved: State, name: str, changed: set[str], world_size: int) -> None:
        """Keep the order and the share of the epoch that is done, and drop what cannot be carried over."""
        loaders = self._loaders(self._fit_loop if name == "train" else self._val_loop)
        is_rescaled = bool(changed - _WORKER_SETTINGS) or world_size != self._run.trainer.world_size
        if is_rescaled and name == "train" and "used" in saved and saved[name]:
            before = (saved[name][0]["shape"]["batch size"] or 1) * world_size
            now = (loaders[0].shape()["batch size"] or 1) * self._run.trainer.world_size
            used = int(min(saved["used"] * before // now, self._fit_loop.max_batches - 1))
            saved |= {"fetched": saved["fetched"] + used - saved["used"], "used": used, "is_rescaled": True}
        for loader, state in zip(loaders, saved[name], strict=False):
            state["persistent"] = None
            state.pop("own_state", None)
            if "pass" in state:
                length = length_of(loader)
                fetched = saved["used"] % length if length else saved["used"]
                kept = {key: state["pass"][key] for key in ("origin", "first_fetch", "reuses_workers")}
                state |= {"pass": kept | {"fetched": fetched, "ahead": 0, "marks": []}, "served": saved["used"]}

    def continue_epoch(self, saved: State) -> None:
        """After ``iter``, which has set Lightning's own counts to zero."""
        if "used" in saved and saved["train"]:
            fetcher, modes = self._fit_loop._data_fetcher, self._fit_loop._combined_loader._iterator
            fetcher.fetched = saved["fetched"]
            modes._idx += saved["used"]
            if hasattr(modes, "_consumed") and saved["started_over"]:
                modes._consumed = saved["started_over"]

    def restore_generators(self, saved: State, notes: list[str]) -> None:
        for loop, name in ((self._fit_loop, "train"), (self._val_loop, "validation")):
            for loader, state in zip(self._loaders(loop), saved[name], strict=False):
                loader.restore_generators(state, notes)

    def _watch_replay(self, numbers: range) -> Iterator[int]:
        from tqdm.auto import tqdm  # late, to keep activation short

        bar = self._run.trainer.progress_bar_callback
        is_shown = bool(numbers) and self._run.trainer.is_global_zero and getattr(bar, "is_enabled", bar is not None)
        with tqdm(numbers, desc="Replaying to the stop", unit="batch", disable=not is_shown) as shown:
            for number in shown:
                self._run.stop_if_alone()
                yield number


def _changes(loader: FollowedLoader, state: State, notes: list[str]) -> list[str]:
    before, now = state["shape"], loader.shape()
    changed = [name for name in now if before[name] != now[name]]
    notes += [f"a loader's {name} was {before[name]} and is now {now[name]}" for name in changed]
    return changed
