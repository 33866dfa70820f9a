"""Follows the loaders of a ``fit`` from pass to pass, by standing in for them inside Lightning's CombinedLoader."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .kinds import EndedIterator, is_torchdata, kind_of, persistent_iterator, worker_count
from .passes import WORKERS_LOST, Pass
from .randomness import data_generators, global_generators
from .stored import State
from .worker_states import StateLost, worker_states_of

Later = Callable[[list[str]], State]
"""Finishes a bookmark at the stop, adding to the reasons why the resume will not be exact."""


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class Opening:
    """The pass whose iterator is being built, if any. torch builds it out of our sight."""

    current: Pass | None = None
    iterator: Any = None

    def adopt(self, iterator: Any, loader: Any) -> None:
        if self.current is not None and self.current.loader is loader:
            self.iterator = iterator
            self.current.adopt(iterator)

    def equip(self, process: Any) -> None:
        if hasattr(self.iterator, "_graceful_worker_states"):
            worker_states_of(self.iterator).equip(process, len(self.iterator._workers))

    def run(self, opened: Pass, build: Callable[[], None]) -> Pass:
        self.current = opened
        try:
            build()
        finally:
            self.current = self.iterator = None
        return opened


class FollowedLoader:
    def __init__(self, loader: Any, opening: Opening) -> None:
        self.loader = loader
        self.owned = data_generators(loader)
        self.may_run_ahead = False
        self.is_dormant = False
        self._opening = opening
        self._generators = global_generators() | self.owned
        # Weak, so that workers end exactly when they would without us.
        self._pass: Callable[[], Pass | None] = lambda: None
        self._passes = 0
        self._served_before = 0
        self._restored: Pass | None = None
        self._workers_to_revive: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.loader,)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_dormant:
            return iter(())
        if self._restored is not None:
            opened, self._restored = self._restored, None
            return opened
        ending, opened = self._pass(), self._new_pass()
        self._passes += 1
        self._opening.run(opened, lambda: opened.open(self._workers_to_revive))
        self._workers_to_revive = None
        self._served_before += 0 if ending is None else ending.served
        return self._follow(opened)

    def begin_epoch(self) -> None:
        if self._restored is None:
            self._pass, self._served_before = lambda: None, 0

    def _new_pass(self) -> Pass:
        return Pass(self.loader, self._generators, self.may_run_ahead)

    def _follow(self, opened: Pass) -> Pass:
        self._pass = weakref.ref(opened)
        return opened

    def shape(self) -> State:
        """What must stay the same for an exact resume."""
        loader = self.loader
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        return {
            "kind of loader": kind_of(loader),
            "batch size": batch_size if type(batch_size) is int else None,
            "dataset length": length_of(getattr(loader, "dataset", None)),
            "number of batches": length_of(loader),
            "number of workers": worker_count(loader),
            "persistent_workers": bool(worker_count(loader) and loader.persistent_workers),
        }

    def bookmark(self, with_own_state: bool, timeout: float) -> Later:
        """The state between two passes. This is cheap: what is not, waits until there is a stop."""
        generators, passes, to_revive = self.owned.capture(), self._passes, self._workers_to_revive
        running = persistent_iterator(self.loader)
        states = getattr(running, "_graceful_worker_states", None)
        worker_passes = 0 if states is None else states.passes
        reference = None if running is None else weakref.ref(running)

        def finish(notes: list[str]) -> State:
            saved: State = {"shape": self.shape(), "generators": generators, "persistent": to_revive}
            if reference is not None and (iterator := reference()) is not None:
                saved["persistent"] = {"reuses_workers": True, "base_seed": iterator._base_seed}
                try:
                    workers = worker_states_of(iterator).after_pass(worker_passes, iterator, timeout)
                    saved["persistent"]["workers"] = workers
                except StateLost:
                    notes.append(WORKERS_LOST)
            if getattr(self.loader, "persistent_workers", False) and not worker_count(self.loader):
                notes.append(f"{type(self.loader).__name__} runs persistent workers in a way of its own")
            if with_own_state and kind_of(self.loader) == "stateful":
                if passes == self._passes:
                    saved["own_state"] = self.loader.state_dict()
                elif self._has_state_between_passes():
                    notes.append("the stop fell while a stateful loader was starting an epoch")
            return saved

        return finish

    def _has_state_between_passes(self) -> bool:
        # torchdata's state describes a pass. Only the dataset's part of it means anything for the next one.
        return kind_of(self.loader.dataset if is_torchdata(self.loader) else self.loader) == "stateful"

    def save_within_pass(self, used: int, notes: list[str]) -> State:
        """``used`` counts the batches of this epoch that were trained on."""
        current = self._pass()
        assert current is not None
        unused = max(0, self._served_before + current.served - used)
        return {
            "shape": self.shape(),
            "generators": self.owned.capture(),
            "pass": current.save(unused, notes),
            "served": self._served_before + current.served - unused,
        }

    def restore(self, saved: State, notes: list[str], watch: Callable[[range], Iterable[int]]) -> None:
        if persistent_iterator(self.loader) is not None:
            self.loader._iterator = None
        opened = self._new_pass()
        if "pass" in saved:
            self._opening.run(opened, lambda: opened.restore(saved["pass"], notes, watch))
            self._restored, self._served_before = self._follow(opened), saved["served"]
        elif "own_state" not in saved:
            self._workers_to_revive = saved["persistent"]
        elif not self._has_state_between_passes():
            self._workers_to_revive, self.loader._iterator = saved["persistent"], EndedIterator(saved["own_state"])
        elif is_torchdata(self.loader):
            self._opening.run(opened, lambda: opened.reopen_finished(saved["own_state"], saved["persistent"]))
        else:
            self.loader.load_state_dict(saved["own_state"])

    def restore_generators(self, saved: State, notes: list[str]) -> None:
        if missing := self.owned.restore(saved["generators"]):
            notes.append(f"a loader no longer has {', '.join(missing)}")


def _itself(loader: Any) -> Any:
    return loader
