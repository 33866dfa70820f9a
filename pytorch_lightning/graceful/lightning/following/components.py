"""The parts of a snapshot. A new kind of state is a ``Component``, and a line in ``Components``."""

import os
from typing import TYPE_CHECKING, TypedDict, cast

import torch

from ...base.torch_internals.objects import modules_by_id, parameters_of
from ...state import generators
from ...state.comparison import ScriptComparison
from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.objects.baseline import digest_of_state
from ...state.objects.restoring import Restorer
from ...state.objects.tracker import ObjectTracker
from ..internals.averaging import is_in_last_pass_of_swa
from ..internals.checkpointers import CheckpointCallbacks
from ..internals.host import Host
from ..internals.logged_values import LoggedValues
from ..internals.loops import Counters, Validation
from ..internals.scopes import model_roots, model_scope
from ..run import Run
from . import failure
from .attributes import Attributes
from .data import Data
from .gradients import GradientOrder, Gradients

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Components:
    def __init__(self, run: Run) -> None:
        host, trainer = run.host, run.trainer
        self.tracker = ObjectTracker(
            lambda: model_roots(trainer, host.lightning),
            lambda: model_scope(trainer, host.lightning, self.data.all_loaders()),
        )
        restorer = Restorer(self.tracker)
        self.data: Data = Data(run, self.tracker, restorer)
        self.attributes = Attributes(trainer, self.tracker, restorer)
        self.logged_values, self.generators = LoggedValues(host), GlobalGenerators(trainer)
        self.gradients = Gradients(trainer, host.loops)
        self.failure = failure.Failure(host)
        # In the order in which they are loaded. Loading draws random numbers, so those come last.
        self.all: dict[str, Component] = {
            "loops": LoopPosition(host),
            "data": self.data,
            "checkpoint callbacks": CheckpointCallbacks(host),
            "modes": Modes(host),
            "attributes": self.attributes,
            "gradient order": GradientOrder(trainer),
            "gradients": self.gradients,
            "logged values": self.logged_values,
            failure.NAME: self.failure,
            "random generators": self.generators,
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
            if is_in_last_pass_of_swa(self._host):
                saving.notes.append(
                    "it was saved in the last pass of StochasticWeightAveraging, which updates BatchNorm"
                )
            return state

        return finish

    def public_state(self, state: object) -> object:
        return state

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
        # By id, since names cost more, and most of these are never saved.
        modules = modules_by_id(self._trainer.lightning_module)
        training = {identity: each.training for identity, each in modules.items()}
        requires_grad = {id(each): each.requires_grad for each in parameters_of(modules.values())}
        before_validation = self._loops.modes_before_validation() if place == "validation end" else None

        def finish(saving: SaveRequest) -> dict[str, dict[str, bool]]:
            module = self._trainer.lightning_module
            flags = {
                "training": before_validation
                or {name: training.get(id(each), each.training) for name, each in module.named_modules()},
                "requires_grad": {
                    name: requires_grad.get(id(each), each.requires_grad) for name, each in module.named_parameters()
                },
            }
            return {
                kind: {name: flag for name, flag in each.items() if self._initial[kind].get(name) != flag}
                for kind, each in flags.items()
            }

        return finish

    def public_state(self, state: object) -> object:
        return state

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved, module = cast("dict[str, dict[str, bool]]", state), self._trainer.lightning_module
        training, requires_grad = (self._initial[kind] | saved[kind] for kind in ("training", "requires_grad"))
        for name, part in module.named_modules():
            part.training = training.get(name, part.training)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad != requires_grad.get(name, parameter.requires_grad):
                parameter.requires_grad = requires_grad[name]


class GeneratorsState(TypedDict):
    states: generators.Globals
    starts: dict[str, int] | None
    """Digests of how the script had left them before the run's first life. None in older formats."""


class GlobalGenerators(Component):
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._starts: dict[str, int] = {}

    def _states(self) -> generators.Globals:
        return generators.global_states(self._trainer.strategy.root_device)

    def note_starts(self) -> None:
        self._starts = {name: digest_of_state(state) for name, state in self._states().items()}

    def start_as(self, starts: dict[str, int]) -> bool:
        return all(self._starts.get(name, digest) == digest for name, digest in starts.items())

    def freeze(self, place: Place) -> Frozen:
        state = GeneratorsState(states=self._states(), starts=self._starts or None)
        return lambda _: state

    def public_state(self, state: object) -> object:
        return state

    def reconcile(self, saved: GeneratorsState, script: ScriptComparison) -> GeneratorsState:
        """In a branch, a generator that the script starts otherwise goes on from where it is now."""
        starts, states = saved["starts"], dict(saved["states"])
        if script.is_continuation:
            self._starts = starts or {}
            return saved
        for name, own in self._states().items():
            old = (starts or {}).get(name)
            is_kept = script.keeps_generator(old, self._starts.get(name), are_starts_known=starts is not None)
            if name in states and not is_kept:
                if old != digest_of_state(states[name]):
                    script.note_reseeded([name])
                states[name] = own
        return GeneratorsState(states=states, starts=starts)

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        states = cast("GeneratorsState", state)["states"]
        missing = generators.set_global_states(states, self._trainer.strategy.root_device)
        notes += [f"there is no random generator for {name} here" for name in missing]
        if self._trainer.strategy.root_device.type == "cuda" and torch.backends.cudnn.enabled:
            notes += [
                f"cuDNN keeps the generator of the dropout in {name} to itself"
                for name, layer in self._trainer.lightning_module.named_modules()
                if isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1
            ]
