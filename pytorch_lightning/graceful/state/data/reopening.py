"""Takes a new pass to the place where a saved one was.

It begins from the same state, which gives it the same order. It then skips indices, loads the loader's own state, or
replays the batches. A replay is also the way out where a loader's own state fails.
"""

import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import cast

from ...base.log import note_swallowed
from ...base.torch_internals import loader_iterators
from ..values import Unstorable, loads
from .passes import Pass, PassState, PoolState, Source, Stateful, is_stream
from .worker_states import logged_warnings, worker_states_of

# Beyond this, a replay may take hours, and an own state that is nearly right is the lesser evil.
MAX_OPTIONAL_REPLAY = 10_000


class Reopening:
    def __init__(
        self, source: Source, saved: PassState, notes: list[str], watch: Callable[[range], Iterable[int]]
    ) -> None:
        """``watch`` gets to see the batches of a replay go by."""
        self._source, self._saved, self._notes, self._watch = source, saved, notes, watch
        self._name = type(getattr(source.loader, "dataset", source.loader)).__name__
        self.has_loaded_own_state = False
        self.begins_elsewhere = False
        """Then the data has moved on by itself, or is other data, and nothing is skipped."""

    def reopen(self, own_state: object | None) -> Pass:
        if own_state is None:
            opened, flaw = self._again()
        else:
            opened, flaw = self._by_own_state_if_sound(own_state)
        if self.begins_elsewhere:
            return opened
        if flaw:
            self._notes.append(flaw)
        if self._saved["is_exhausted"]:  # a sampler may draw as it ends, and must not do so later
            with suppress(StopIteration):
                opened.hold([opened.fetch(is_served=False)])
        return opened

    def _new_pass(self, workers: PoolState, skip: int = 0) -> Pass:
        loader_iterators.drop_iterator(self._source.loader)
        self._source.restorer.restore(self._saved["origin"], self._notes if self._source.kind == "indexed" else [])
        return Pass(self._source, workers, skip, self._saved["checks"])

    def _again(self) -> tuple[Pass, str | None]:
        """Skips what it can, and fetches the rest again."""
        saved, restorer, is_indexed = self._saved, self._source.restorer, self._source.kind == "indexed"
        used = saved["fetched"] - saved["ahead"]
        opened = self._new_pass(saved["workers"], used) if is_indexed else self._new_pass(saved["workers_at_start"])
        opened.open()
        if saved["first_fetch"] is not None:
            restorer.put_back(saved["first_fetch"])
            opened.first_fetch = saved["first_fetch"]
        other_batches = f"{self._name} gave other batches when it was replayed"
        if is_indexed and not opened.skip_ahead():
            self.begins_elsewhere = True
            return opened, other_batches
        numbers, held = range(opened.fetched, saved["fetched"]), []
        try:
            for number in numbers if is_indexed else self._watch(numbers):
                if (from_end := saved["fetched"] - number) <= len(saved["fetch_states"]):
                    restorer.put_back(saved["fetch_states"][-from_end])
                batch = opened.fetch(is_served=False)
                if number == 0 and not opened.checks.begins_as(saved["checks"]):
                    self.begins_elsewhere = True
                    opened.hold([batch])
                    return opened, other_batches
                if number >= used:
                    held.append(batch)
        except StopIteration:
            return opened, f"{self._name} ended before the place where the run was stopped"
        opened.hold(held)
        if opened.checks.agree_with(saved["checks"]):
            return opened, None
        if is_indexed:
            return opened, f"the sampler of {self._name} gave another order; it may draw while the model trains"
        return opened, other_batches

    def _by_own_state_if_sound(self, state: object) -> tuple[Pass, str | None]:
        try:
            doubt = self._doubt_about(state)
            if doubt is None or self._saved["fetched"] > MAX_OPTIONAL_REPLAY:
                return self._by_own_state(state), doubt
        except Exception as error:
            note_swallowed(error, "load a loader's own state")
            traceback.clear_frames(error.__traceback__)  # they hold the failed iterator, and so its workers
            self._forget_own_state()
            opened, flaw = self._again()
            return opened, flaw and f"the state of {self._name} failed to load ({error!r}), and {flaw}"
        self._forget_own_state()
        opened, flaw = self._again()
        return (opened, None) if flaw is None else (self._by_own_state(state), doubt)

    def _doubt_about(self, state: object) -> str | None:
        if self._held() is None:
            return f"a batch that {self._name} had given ahead could not be saved, so it is left out"
        if not is_stream(self._source.loader):
            return None
        # A stream takes its state only as it is read, perhaps in a worker. So this is a trial.
        complaints: list[str] = []
        with logged_warnings(complaints):
            trial = self._by_own_state(state, is_trial=True)
            for _ in islice(trial.iterator, max(1, loader_iterators.worker_count(trial.loader))):
                pass
        if (workers := worker_states_of(trial.built)) is not None:
            complaints += workers.complaints
        return f"{self._name} said of its state: {complaints[0]}" if complaints else None

    def _held(self) -> list[object] | None:
        with suppress(Unstorable):
            return None if self._saved["held"] is None else cast("list[object]", loads(self._saved["held"]))
        return None

    def _by_own_state(self, state: object, is_trial: bool = False) -> Pass:
        opened = self._new_pass(self._saved["workers"])
        self.begins_elsewhere = False
        opened.reports_warnings, self.has_loaded_own_state = is_trial, True
        cast("Stateful", opened.loader).load_state_dict(deepcopy(state))
        opened.open()
        opened.continue_from(self._saved, state)
        opened.hold(self._held() or [])
        return opened

    def _forget_own_state(self) -> None:
        self.has_loaded_own_state = False
        self._source.own_states.revert()
