"""Takes a failed ``fit`` back to its latest undo point, for as long as it is being saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...state.undo.copies import UndoLog
from ..following.follower import Follower
from ..run import Run
from .undo_points import UndoPoint, UndoPoints

_MOST_NAMES = 4


class Unsavable(Exception):
    """Says why there is no whole state to save."""


@dataclass
class TakenBack:
    point: UndoPoint
    finished: int
    notes: list[str] = field(default_factory=list)
    """The reasons why a resume will not be exact."""


class TakingBack:
    def __init__(self, run: Run, follower: Follower, points: UndoPoints) -> None:
        self._host, self._trainer, self._follower, self._points = run.host, run.trainer, follower, points

    @contextmanager
    def to_latest_point(self) -> Iterator[TakenBack]:
        """Afterwards all is as the error left it, for the hooks and for a debugger."""
        with UndoLog() as log:
            state = self._put_back(log)
            with self._follower.at(state.point.place):
                yield state

    def _put_back(self, log: UndoLog) -> TakenBack:
        point, notes = self._choose()
        state = TakenBack(point, point.finished, notes)
        if point.place in ("loaders", "validation"):
            self._check_bookmark(point)
            return state
        if not self._put_gradients_back(point, log):
            state.notes.append("the error came when a backward pass had added to gradients from before")
        if point.loops is None:
            self._points.count_last_fetch(log)
        else:
            point.loops.put_back(log)
        self._follower.parts.data.undo_failed_fetch()
        for each, position in point.passes:
            log.enter_context(each.rewound(position))
        lost = list(point.callbacks.put_back(log)) if point.callbacks is not None else []
        if point.step is not None:
            lost += point.step.put_back(log)
            if (name := point.step.modules.changed_weights()) is not None:
                self._refuse_if_optimizing(point)
                state.notes.append(f"the weights of {name} were changed by the code that failed")
        if lost:
            more = f" and {len(lost) - _MOST_NAMES} more" if len(lost) > _MOST_NAMES else ""
            state.notes.append(f"{', '.join(lost[:_MOST_NAMES])}{more} could not be put back to before the error")
            if point.place in ("epoch end", "validation end"):  # the hook may have emptied what it would need again
                state.finished += 1
        return state

    def _choose(self) -> tuple[UndoPoint, list[str]]:
        points = self._points
        if points.has_half_a_step:
            raise Unsavable("the error came in the middle of an optimizer step")
        if points.is_changing_weights:
            if (after := points.point_after_step()) is None:
                raise Unsavable("the error came after an optimizer had stepped, and before the end of its batch")
            return after, ["the error came while the schedulers stepped"]
        if (latest := points.latest) is None:
            raise Unsavable("the error came where the run's state is not known")
        # Other ranks are at other batches of it, and sharded gradients cannot be saved.
        first, is_shared = points.accumulation, self._trainer.world_size > 1 or self._host.are_weights_sharded
        if first is not None and self._can_rewind(first) and (is_shared or not self._has_whole_gradients(latest)):
            return first, []
        if not self._can_rewind(latest):
            raise Unsavable("the step had fetched too many batches, or started a loader over")
        return latest, []

    def _can_rewind(self, point: UndoPoint) -> bool:
        passes = [each for each, _ in point.passes]
        is_same = not passes or passes == self._follower.parts.data.training_passes()
        return is_same and all(each.can_rewind_to(position) for each, position in point.passes)

    def _has_whole_gradients(self, point: UndoPoint) -> bool:
        with UndoLog() as trial:
            return self._put_gradients_back(point, trial)

    def _put_gradients_back(self, point: UndoPoint, log: UndoLog) -> bool:
        is_manual = not self._trainer.lightning_module.automatic_optimization
        return point.gradients is None or point.gradients.put_back(log, may_be_cleared=is_manual)

    def _refuse_if_optimizing(self, point: UndoPoint) -> None:
        """A module can step an optimizer, or change its weights, without Lightning's knowing."""
        if point.place == "batch" and self._host.steps_by_itself:
            raise Unsavable("the step that failed had begun to change the weights")

    def _check_bookmark(self, point: UndoPoint) -> None:
        if self._follower.place() != point.place:
            raise Unsavable("the error came where the run's state is not known")
        if point.place == "validation" and not self._follower.can_take_back_validation:
            raise Unsavable("the validation that failed had replaced the weights, or other state that is too large")
