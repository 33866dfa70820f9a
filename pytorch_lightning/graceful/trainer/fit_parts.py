"""The parts of a snapshot. A new kind of state is a class with their two methods, and a line in ``Parts``."""

import math
import os
from typing import TYPE_CHECKING, TypedDict, cast

from ..snapshot import generators
from ..snapshot.belongings import Belongings
from ..snapshot.changes import Changes
from ..snapshot.gradients import GradientOrder, Gradients
from ..snapshot.part import Frozen, Part, Place, Saving
from ..snapshot.unsaved import Unsaved
from ..stopping.run import Run
from .fit_data import Data
from .fit_logged import LoggedValues
from .fit_scopes import model_roots, model_scope
from .host import callbacks_in
from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import Timer
    from pytorch_lightning.loops.progress import _BaseProgress


class Parts:
    def __init__(self, run: Run) -> None:
        trainer, lightning = run.trainer, run.lightning
        self.belongings = Belongings(
            lambda: model_roots(trainer), lambda: model_scope(trainer, lightning, self.data.loaders())
        )
        self.loops = Loops(trainer, lightning)
        self.data: Data = Data(run, self.belongings)
        self.modes = Modes(trainer)
        self.attributes = Attributes(self.belongings)
        self.gradients = Gradients(trainer, trainer.fit_loop.epoch_loop._should_accumulate)
        # In the order in which they are loaded. Loading draws random numbers, so those come last.
        self.all: dict[str, Part] = {
            "loops": self.loops,
            "data": self.data,
            "checkpoint callbacks": CheckpointCallbacks(trainer, lightning),
            "modes": self.modes,
            "attributes": self.attributes,
            "gradient order": GradientOrder(trainer),
            "gradients": self.gradients,
            "logged values": LoggedValues(trainer, lightning),
            "random generators": GlobalGenerators(trainer),
        }


def counters_of(trainer: "Trainer") -> "dict[str, _BaseProgress]":
    epoch_loop = trainer.fit_loop.epoch_loop
    return {
        "epochs": trainer.fit_loop.epoch_progress,
        "batches": epoch_loop.batch_progress,
        "schedulers": epoch_loop.scheduler_progress,
        "optimizers": epoch_loop.automatic_optimization.optim_progress,
        "validation": epoch_loop.val_loop.batch_progress,
    }


def timers(trainer: "Trainer", lightning: Namespace) -> "list[Timer]":
    return [each for each in callbacks_in(trainer) if isinstance(each, lightning.pl.callbacks.Timer)]


def is_time_up(trainer: "Trainer", lightning: Namespace) -> bool:
    return any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers(trainer, lightning))


class _Validation(TypedDict):
    seen: dict[int, int]
    has_run: bool


class LoopsState(TypedDict, total=False):
    counters: dict[str, dict[str, object]]
    validation: _Validation
    should_stop: bool
    accumulate_grad_batches: int
    global_seed: str | None


class Loops:
    def __init__(self, trainer: "Trainer", lightning: Namespace) -> None:
        self._trainer, self._lightning = trainer, lightning
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop

    def freeze(self, place: Place) -> Frozen:
        trainer, val_loop = self._trainer, self._val_loop
        state = LoopsState(
            counters={name: counter.state_dict() for name, counter in counters_of(trainer).items()},
            validation=_Validation(seen=dict(val_loop._seen_batches_per_dataloader), has_run=val_loop._has_run),
            # The next life has its own time limit.
            should_stop=bool(trainer.should_stop) and not is_time_up(trainer, self._lightning),
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            global_seed=os.environ.get("PL_GLOBAL_SEED"),
        )

        def finish(saving: Saving) -> LoopsState:
            for callback in callbacks_in(trainer):
                if isinstance(callback, self._lightning.pl.callbacks.ModelPruning) and callback._make_pruning_permanent:
                    saving.notes.append("ModelPruning saves its masks as permanent")
            return state

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved, trainer = cast("LoopsState", state), self._trainer
        for name, counter in counters_of(trainer).items():
            counter.load_state_dict(saved["counters"][name])
        trainer.should_stop = trainer.should_stop or saved["should_stop"]
        self._val_loop._seen_batches_per_dataloader.update(saved["validation"]["seen"])
        self._val_loop._has_run = saved["validation"]["has_run"]


class CheckpointCallbacks:
    """What ``ModelCheckpoint`` keeps out of its ``state_dict``."""

    _FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
    # The file has rank 0's. Another rank has scores of its own for a value that is not synced, and a vote on each save.
    _SCORES = ("best_k_models", "kth_best_model_path", "kth_value", "best_model_score", "best_model_path")

    def __init__(self, trainer: "Trainer", lightning: Namespace) -> None:
        self._trainer, self._kind = trainer, lightning.pl.callbacks.ModelCheckpoint

    def _fields(self) -> dict[str, dict[str, object]]:
        callbacks = self._trainer.checkpoint_callbacks
        return {each.state_key: vars(each) for each in callbacks if isinstance(each, self._kind)}

    def freeze(self, place: Place) -> Frozen:
        def finish(saving: Saving) -> object:
            state = {
                key: {name: fields[name] for name in self._FIELDS if name in fields}
                for key, fields in self._fields().items()
            }
            for key, fields in () if self._trainer.is_global_zero else self._fields().items():
                state[key]["scores"] = {name: fields[name] for name in self._SCORES}
                state[key]["scores of"] = str(fields["dirpath"])
            if saving.saver in state:  # as it is once this save is over
                state[saving.saver] |= {"_last_global_step_saved": self._trainer.global_step}
                state[saving.saver] |= {"_last_checkpoint_saved": saving.path}
                if place == "validation end" and "_defer_save_until_validation" in state[saving.saver]:
                    state[saving.saver]["_defer_save_until_validation"] = False
            return state

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        for key, fields in self._fields().items():
            saved = dict(cast("dict[str, dict[str, object]]", state).get(key, {}))
            if path := saved.pop("_last_checkpoint_saved", None):
                # In another directory there is no such file, and `last.ckpt` has to be written anew.
                here = os.path.join(str(fields["dirpath"]), os.path.basename(str(path)))
                saved["_last_checkpoint_saved"] = here if "://" in here or os.path.exists(here) else ""
            scores = cast("dict[str, object]", saved.pop("scores", {}))
            if saved.pop("scores of", None) == str(fields["dirpath"]):
                fields.update(scores)
            fields.update(saved)


class Modes:
    """Which modules train and which parameters are frozen: only the changes, so that a new script can freeze others."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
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
            flags["training"] = dict(self._trainer.fit_loop.epoch_loop.val_loop._module_mode.mode)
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


class Attributes:
    """Of the module, its submodules, the callbacks, the data module and the user's own optimizers."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings
        self.unsaved = Unsaved(belongings)
        self.is_whole = True

    def freeze(self, place: Place) -> Frozen:
        belongings, view = self._belongings, self._belongings.look()

        def finish(saving: Saving) -> _AttributesState:
            # The rest of the file is of now. What a cut validation has changed there is taken back.
            now = belongings.look() if saving.is_cut_short else None
            changes = belongings.changes(view, saving.limit, now, saving.limit if saving.is_ordinary else math.inf)
            return _AttributesState(changes=changes | self.unsaved.entries(changes), is_complete=True)

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        saved = cast("_AttributesState", state)
        self._belongings.is_complete = saved["is_complete"]
        self.is_whole = not self._belongings.restore(saved["changes"], notes)


class GlobalGenerators:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def freeze(self, place: Place) -> Frozen:
        states = generators.global_states(self._trainer.strategy.root_device)
        return lambda _: states

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        missing = generators.set_global_states(cast("generators.Globals", state), self._trainer.strategy.root_device)
        notes += [f"there is no random generator for {name} here" for name in missing]
