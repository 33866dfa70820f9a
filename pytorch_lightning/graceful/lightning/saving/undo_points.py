"""Keeps the latest place of a ``fit`` to which an error can be taken back.

By the time that an error arrives, the step or the hook that raised it has moved generators, buffers, totals and
attributes. A whole snapshot before each step would cost too much, so a point has a light note of these. Between the
moment at which an optimizer begins to change the weights and the hooks that end the batch, there is no point.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch

from ...base.log import note_swallowed, swallowing
from ...base.torch_internals.collectives import collectives_begun
from ...state.component import Place
from ...state.data.passes import Pass, PassPosition
from ...state.undo.copies import UndoLog
from ...state.undo.module_tensors import GradientNote
from ...state.undo.step_note import NoteTaker, ObjectsNote, StepNote
from ..following.failure import HOOKS
from ..following.follower import Follower
from ..internals.host import callbacks_in
from ..internals.loop_note import LoopNote, LoopNotes, note_scope
from ..run import Run

T = TypeVar("T")
END_HOOKS = {hook: place for place, hook in HOOKS.items()}
# How many batches a step that takes `dataloader_iter` can fetch and still be taken back.
_MOST_OWN_FETCHES = 64


@dataclass(slots=True)
class UndoPoint:
    place: Place
    collectives: int
    """How many this rank had begun."""
    loops: LoopNote | None = None
    """None if nothing of Lightning's changes before the next point, or the follower's bookmark has it."""
    finished: int = 0
    """In an end hook: how many of its receivers had returned."""
    step: StepNote | None = None
    """None if none of the user's hooks comes before the next point."""
    callbacks: ObjectsNote | None = None
    gradients: GradientNote | None = None
    passes: Sequence[tuple[Pass, PassPosition]] = field(default=())
    """Only where more batches may be fetched before the next point."""


class UndoPoints:
    """``app/patches/errors.py`` tells it where the loops are. It takes no points before ``begin_epoch``."""

    def __init__(self, run: Run, follower: Follower) -> None:
        self._run, self._host, self._trainer, self._data = run, run.host, run.trainer, follower.parts.data
        self._notes: LoopNotes | None = None
        self._taker: NoteTaker | None = None
        self._is_on_ranks = self._is_automatic = self._is_before_hooks = False
        self._steps_by_itself = self._does_step_fetch = False
        self._callbacks: list[object] = []
        self._are_callbacks_idle = self._is_module_idle = False
        self._stepped_from: int | None = None
        self._last_step: torch.cuda.Event | None = None
        self._was_device_behind = False
        self.latest: UndoPoint | None = None
        self.accumulation: UndoPoint | None = None
        """At the first batch of an accumulation that is under way."""
        self.arguments: tuple[object, ...] | None = None
        """Those of an ``on_train_batch_end`` that has raised."""

    @property
    def is_active(self) -> bool:
        return self._notes is not None

    @property
    def is_changing_weights(self) -> bool:
        return self._stepped_from is not None

    @property
    def has_half_a_step(self) -> bool:
        return self._was_device_behind or (self._notes is not None and self._stepped_from == self._notes.steps)

    def release(self) -> None:
        """The points refer to the data's iterators, and would keep their workers alive."""
        self._notes = self._taker = self.latest = self.accumulation = self.arguments = None

    # Epochs

    def begin_epoch(self) -> None:
        self.latest = self.accumulation = None
        with swallowing("prepare for saves at an error"):
            if self._taker is None:
                self._begin()
            self._notes, self._steps_by_itself = LoopNotes(self._host), self._host.steps_by_itself
            self._does_step_fetch = self._host.does_step_fetch
            self._look_at_receivers()
            self.latest = self._full_point("epoch", self._batches_for("on_train_epoch_start"))

    def _begin(self) -> None:
        self._taker = NoteTaker(note_scope(self._host, self._data.all_loaders))
        self._is_on_ranks = self._trainer.world_size > 1
        self._is_automatic = self._trainer.lightning_module.automatic_optimization
        if self._is_on_ranks and self._trainer.strategy.root_device.type == "cuda":
            self._last_step = torch.cuda.Event()
            self._run.peers.before_release(self._check_device)

    def _batches_for(self, hook: str) -> int | None:
        """A rare hook gets a thorough note, unless only Lightning's own bookkeeping receives it."""
        host = self._host
        receivers = (each for each in host.receivers_of(hook) if host.implements(each, hook))
        return None if all(host.changes_only_itself(each, hook) for each in receivers) else 1

    def _look_at_receivers(self) -> None:
        self._callbacks = list(callbacks_in(self._trainer))
        self._are_callbacks_idle = all(map(self._host.may_be_repeated_after_batch, self._callbacks))
        self._is_module_idle = self._host.may_be_repeated_after_batch(self._trainer.lightning_module)

    def _check_device(self) -> None:
        """An aborted NCCL kernel just ends, and an optimizer step that is queued behind it then takes half a sum."""
        if self._last_step is not None:
            is_queueing = self.is_changing_weights
            self._was_device_behind = is_queueing or not self._last_step.query()

    def rely_on_bookmark(self, place: Place) -> None:
        self.latest, self.accumulation = UndoPoint(place, self._collectives()), None
        if place == "validation" and self._taker is not None:
            self._taker.expect_changes()

    def drop(self) -> None:
        self.latest = self.accumulation = None

    def end_training(self) -> None:
        """Its hooks may replace the weights, as averaging does."""
        if (point := self.latest) is not None and point.place == "epoch end":
            self.latest = self._guarded(lambda: replace(point, step=self._step_note(self._batches_for("on_train_end"))))
        else:
            self.drop()

    # Batches

    def before_fetch(self) -> None:
        self._stepped_from, self._is_before_hooks = None, False
        if self._does_step_fetch:
            self.before_step()
        elif self._notes is not None:
            self._notes.before_fetch()
            self.latest = UndoPoint("batch", self._collectives())

    def count_last_fetch(self, log: UndoLog) -> None:
        if self._notes is not None:
            self._notes.count_last_fetch(log)

    def after_fetch(self, fetcher: object) -> None:
        if self._notes is not None and self._notes.is_training_fetcher(fetcher):
            self.before_step()

    def before_step(self) -> None:
        self.latest = self._guarded(self._point_before_step)

    def _point_before_step(self) -> UndoPoint:
        assert self._notes is not None
        length = self._trainer.accumulate_grad_batches
        is_first = length > 1 and self._notes.batch_index % length == 0
        point = self._full_point("batch")
        if is_first or self._does_step_fetch:
            most = length * (_MOST_OWN_FETCHES if self._does_step_fetch else 1)
            point.loops = self._notes.take_with_fetcher()
            point.passes = [(each, each.position(most)) for each in self._data.training_passes()]
        if is_first:
            self.accumulation = point
        return point

    def after_closure(self) -> None:
        """From here on, an optimizer or the user's ``optimizer_step`` may change the weights at any time."""
        if self._trainer.accumulate_grad_batches == 1 or not self._host.loops.is_accumulating:
            self._is_before_hooks = not self.is_changing_weights and not self._steps_by_itself
            self.begin_changing_weights()

    def before_optimizer_hooks(self) -> None:
        """``on_before_optimizer_step`` and clipping come after the closure, and still before any change."""
        if self._is_before_hooks:
            self._is_before_hooks, self._stepped_from = False, None

    def begin_changing_weights(self) -> None:
        self._run.peers.raise_if_abandoned()  # an aborted reduction need not raise
        assert self._notes is not None
        self._stepped_from = self._notes.steps

    def point_after_step(self) -> UndoPoint | None:
        """For an error between a finished optimizer step and the hooks, where only the schedulers run."""
        if self._notes is None or self.has_half_a_step or not self._notes.is_between_step_and_hooks:
            return None
        return UndoPoint("batch end", self._collectives(), self._notes.take())

    # The hooks that end a batch, a validation or an epoch

    def are_callbacks_idle_after_batch(self) -> bool:
        """Most runs have only a progress bar and a checkpoint for each epoch, and need no point before those."""
        if callbacks_in(self._trainer) != self._callbacks:
            self._look_at_receivers()
        return self._are_callbacks_idle

    def call_idle_callbacks(self, call: Callable[[], T], args: tuple[object, ...]) -> T:
        """They count as finished, so that one point serves before and after them."""
        self._reach(self._point_after_batch, len(self._callbacks) + self._is_module_idle)
        try:
            return call()
        except Exception:
            self.arguments = args[:2]
            raise

    def is_module_idle_after_batch(self) -> bool:
        return self._is_module_idle and self._are_callbacks_idle

    def _point_after_batch(self, finished: int) -> UndoPoint:
        assert self._notes is not None
        return UndoPoint("batch end", self._collectives(), self._notes.take_after_batch(), finished)

    def callbacks_of_call(self, hook: str, *, are_monitoring: bool) -> list[object]:
        """At an epoch's end, the callbacks that monitor come after the module."""
        everyone = self._host.receivers_of(hook)
        place = next(number for number, each in enumerate(everyone) if each is self._trainer.lightning_module)
        return everyone[place + 1 :] if are_monitoring else everyone[:place]

    def call_end_hook(self, hook: str, receivers: list[object], call: Callable[[], T], args: tuple[object, ...]) -> T:
        """``call`` takes ``hook`` to ``receivers``. Lightning makes up to three such calls for one hook."""
        place, latest = END_HOOKS[hook], self.latest
        if place == "validation end" and (latest is None or latest.place not in ("validation", place)):
            return call()  # of a validation that a hook runs by itself
        everyone = self._host.receivers_of(hook)
        try:
            with self._taking_points(hook, everyone, receivers):
                result = call()
        except Exception:
            self.arguments = args[:2] if place == "batch end" else None
            raise
        if receivers and receivers[-1] is everyone[-1]:
            self._before_receiver(hook, len(everyone), None)
        return result

    def _taking_points(
        self, hook: str, everyone: list[object], receivers: list[object]
    ) -> AbstractContextManager[None]:
        """A row of receivers that change only themselves shares a point. One that does nothing needs none."""
        called = [each for each in receivers if callable(getattr(each, hook, None))]
        numbers = {id(each): number for number, each in enumerate(everyone)}
        plan: list[Callable[[], None] | None] = []
        row: list[object] | None = None
        for receiver in called:
            plan.append(None)
            if not self._host.implements(receiver, hook):
                continue
            is_contained = self._host.changes_only_itself(receiver, hook)
            if is_contained and row is not None:
                row.append(receiver)
                continue
            row = [receiver] if is_contained else None
            plan[-1] = partial(self._before_receiver, hook, numbers[id(receiver)], row)
        steps = [step for step in plan if step is not None]
        if len(steps) == 1:
            steps[0]()
        return self._before_each(hook, plan) if len(steps) > 1 else nullcontext()

    @contextmanager
    def _before_each(self, hook: str, plan: list[Callable[[], None] | None]) -> Iterator[None]:
        steps = iter(plan)
        with self._run.hooks.as_each_gets(hook, lambda: (step := next(steps, None)) and step()):
            yield

    def _before_receiver(self, hook: str, number: int, row: list[object] | None) -> None:
        self._reach(partial(self._point_in_hook, END_HOOKS[hook], row=row), number)

    def _reach(self, point: Callable[[int], UndoPoint], finished: int) -> None:
        self.latest = self._guarded(partial(point, finished))
        if self._stepped_from is not None:
            if self._last_step is not None:
                self._last_step.record()
            self._stepped_from = self.accumulation = None

    def _point_in_hook(self, place: Place, number: int, row: list[object] | None) -> UndoPoint:
        assert self._notes is not None and self._taker is not None
        is_last = number == len(self._host.callbacks) + 1
        if is_last and place == "batch end":
            return self._point_after_batch(number)
        # After an epoch's last receiver, Lightning resets the user's metrics.
        if row is not None or (is_last and place != "epoch end"):
            callbacks = None if row is None else self._taker.take_of(row)
            return UndoPoint(place, self._collectives(), self._notes.take(), number, callbacks=callbacks)
        batches = {"epoch end": self._host.loops.batches_begun, "validation end": self._host.validation_batch}
        point = self._full_point(place, None if is_last else batches.get(place))
        point.finished = number
        return point

    # Notes

    def _guarded(self, take: Callable[[], UndoPoint]) -> UndoPoint | None:
        try:
            return take()
        except Exception as error:
            note_swallowed(error, "note the state before a step or a hook")
            self.accumulation = None
            return None

    def _collectives(self) -> int:
        return collectives_begun() if self._is_on_ranks else 0

    def _step_note(self, batches: int | None) -> StepNote:
        assert self._taker is not None
        return self._taker.take() if batches is None else self._taker.take_thoroughly(batches)

    def _full_point(self, place: Place, batches: int | None = None) -> UndoPoint:
        """``batches`` is given for a hook that comes only once in so many."""
        assert self._notes is not None
        step = self._step_note(batches)
        point = UndoPoint(place, self._collectives(), self._notes.take_with_totals(), step=step)
        if not self._is_automatic or (self._trainer.accumulate_grad_batches > 1 and self._host.loops.is_accumulating):
            point.gradients = GradientNote(step.modules.layout)
        return point
