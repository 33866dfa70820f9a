"""The parts of a snapshot. A new kind of state is a ``Component``, and a line in ``Components``."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypedDict, cast

from ...state import generators
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.objects.restoring import Changes
from ...state.objects.tracker import ObjectTracker, View
from ...state.objects.unsaved import Unsaved
from ..internals.checkpointers import CheckpointCallbacks
from ..internals.host import Host
from ..internals.logged_values import LoggedValues
from ..internals.loops import Counters, Validation
from ..internals.scopes import model_roots, model_scope
from ..run import Run
from .data import Data
from .gradients import GradientOrder, Gradients

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Components:
    def __init__(self, run: Run) -> None:
        host, trainer = run.host, run.trainer
        self.belongings = ObjectTracker(
            lambda: model_roots(trainer), lambda: model_scope(trainer, host.lightning, self.data.all_loaders())
        )
        self.data: Data = Data(run, self.belongings)
        self.attributes = Attributes(self.belongings)
        self.gradients = Gradients(trainer, host.loops)
        # In the order in which they are loaded. Loading draws random numbers, so those come last.
        self.all: dict[str, Component] = {
            "loops": LoopPosition(host),
            "data": self.data,
            "checkpoint callbacks": CheckpointCallbacks(host),
            "modes": Modes(host),
            "attributes": self.attributes,
            "gradient order": GradientOrder(trainer),
            "gradients": self.gradients,
            "logged values": LoggedValues(host),
            "random generators": GlobalGenerators(trainer),
        }

    def take_baselines(self) -> None:
        # The attributes late, or a hook that another part adds would count as the work of training.
        for part in sorted(self.all.values(), key=lambda part: part is self.attributes):
            part.take_baseline()


class LoopsState(TypedDict, total=False):
    counters: Counters
    validation: Validation
    should_stop: bool
    accumulate_grad_batches: int
    global_seed: str | None


class LoopPosition(Component):
    is_of_one_rank = False

    def __init__(self, host: Host) -> None:
        self._host, self._trainer, self._loops = host, host.trainer, host.loops

    def freeze(self, place: Place) -> Frozen:
        state = LoopsState(
            counters=self._loops.counters(),
            validation=self._loops.validation(),
            # The next life has its own time limit.
            should_stop=bool(self._trainer.should_stop) and not self._host.is_time_up,
            accumulate_grad_batches=self._trainer.accumulate_grad_batches,
            global_seed=os.environ.get("PL_GLOBAL_SEED"),
        )

        def finish(saving: SaveRequest) -> LoopsState:
            if self._host.saves_pruning_as_permanent:
                saving.notes.append("ModelPruning saves its masks as permanent")
            return state

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved = cast("LoopsState", state)
        self._loops.load_counters(saved["counters"])
        self._trainer.should_stop = self._trainer.should_stop or saved["should_stop"]
        self._loops.load_validation(saved["validation"])


class Modes(Component):
    """Which modules train and which parameters are frozen: only the changes, so that a new script can freeze others."""

    is_of_one_rank = False

    def __init__(self, host: Host) -> None:
        self._trainer, self._loops = host.trainer, host.loops
        self._initial: dict[str, dict[str, bool]] = {"training": {}, "requires_grad": {}}

    def take_baseline(self) -> None:
        self._initial = self._flags()

    def _flags(self) -> dict[str, dict[str, bool]]:
        module = self._trainer.lightning_module
        return {
            "training": {name: part.training for name, part in module.named_modules()},
            "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        }

    def freeze(self, place: Place) -> Frozen:
        flags = self._flags()
        if place == "validation end":
            flags["training"] = self._loops.modes_before_validation()
        return lambda _: {
            kind: {name: flag for name, flag in each.items() if self._initial[kind].get(name) != flag}
            for kind, each in flags.items()
        }

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved, module = cast("dict[str, dict[str, bool]]", state), self._trainer.lightning_module
        training, requires_grad = (self._initial[kind] | saved[kind] for kind in ("training", "requires_grad"))
        for name, part in module.named_modules():
            part.training = training.get(name, part.training)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad != requires_grad.get(name, parameter.requires_grad):
                parameter.requires_grad = requires_grad[name]


class _AttributesState(TypedDict):
    changes: Changes
    is_complete: bool


class Attributes(Component):
    """Of the module, its submodules, the callbacks, the data module and the user's own optimizers."""

    def __init__(self, belongings: ObjectTracker) -> None:
        self._belongings = belongings
        self._unsaved = Unsaved(belongings)
        self._changed_by_sanity_check: tuple[View, View] | None = None
        self.is_whole = True

    @contextmanager
    def sanity_check(self) -> Iterator[None]:
        """A resume may skip it, so what it changes has to be saved."""
        before = self._belongings.look()
        yield
        self._changed_by_sanity_check = before, self._belongings.look()

    def take_baseline(self) -> None:
        earlier, self._changed_by_sanity_check = self._changed_by_sanity_check, None
        self._belongings.take_baseline(earlier)
        self._unsaved.take_baseline()

    def freeze(self, place: Place) -> Frozen:
        belongings, view = self._belongings, self._belongings.look()

        def finish(saving: SaveRequest) -> _AttributesState:
            # The rest of the file is of now. What a cut validation has changed there is taken back.
            now = belongings.look() if saving.is_cut_short else None
            changes = belongings.changes(view, saving.limit, now, saving.limit if saving.is_ordinary else math.inf)
            return _AttributesState(changes=changes | self._unsaved.entries(changes), is_complete=True)

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved = cast("_AttributesState", state)
        self._belongings.is_complete = saved["is_complete"]
        self.is_whole = not self._belongings.restore(saved["changes"], notes)

    def late_notes(self) -> Iterator[str]:
        return self._belongings.late_notes()

    def gradient_notes(self) -> Iterator[str]:
        return self._belongings.places.late_notes()


class GlobalGenerators(Component):
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def freeze(self, place: Place) -> Frozen:
        states = generators.global_states(self._trainer.strategy.root_device)
        return lambda _: states

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        missing = generators.set_global_states(cast("generators.Globals", state), self._trainer.strategy.root_device)
        notes += [f"there is no random generator for {name} here" for name in missing]
