"""What ``ModelCheckpoint`` keeps out of its ``state_dict``, and what is left of its hook after a save."""

import os
from typing import TYPE_CHECKING, cast

from ...state.component import Component, Frozen, Place, SaveRequest
from ...storage.locations import is_same_place
from .host import Host

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import ModelCheckpoint


class CheckpointCallbacks(Component):
    is_of_one_rank = False
    _FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
    # The file has rank 0's. Another rank has scores of its own for a value that is not synced, and a vote on each save.
    _SCORES = ("best_k_models", "kth_best_model_path", "kth_value", "best_model_score", "best_model_path")

    def __init__(self, host: Host) -> None:
        self._trainer, self._kind = host.trainer, host.pl.callbacks.ModelCheckpoint

    def _fields(self) -> dict[str, dict[str, object]]:
        callbacks = self._trainer.checkpoint_callbacks
        return {each.state_key: vars(each) for each in callbacks if isinstance(each, self._kind)}

    def freeze(self, place: Place) -> Frozen:
        def finish(saving: SaveRequest) -> object:
            state = {
                key: {name: fields[name] for name in self._FIELDS if name in fields}
                for key, fields in self._fields().items()
            }
            if not self._trainer.is_global_zero:
                for key, fields in self._fields().items():
                    state[key]["scores"] = {name: fields[name] for name in self._SCORES}
                    state[key]["scores of"] = str(fields["dirpath"])
            if saving.saver in state:  # as it is once this save is over
                state[saving.saver] |= {"_last_global_step_saved": self._trainer.global_step}
                state[saving.saver] |= {"_last_checkpoint_saved": saving.path}
                if place == "validation end" and "_defer_save_until_validation" in state[saving.saver]:
                    state[saving.saver]["_defer_save_until_validation"] = False
            return state

        return finish

    def public_state(self, state: object) -> object:
        """No paths."""
        saved = cast("dict[str, dict[str, object]]", state)
        return {
            key: {name: value for name, value in fields.items() if isinstance(value, int)}
            for key, fields in saved.items()
        }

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


def save_last_file(saver: "ModelCheckpoint", trainer: "Trainer", *_: object) -> None:
    if saver.save_last and saver._last_checkpoint_saved not in ("", saver.last_model_path):
        candidates = saver._monitor_candidates(trainer)
        link = saver.format_checkpoint_name(candidates, saver.CHECKPOINT_NAME_LAST)
        if is_same_place(link, saver._last_checkpoint_saved):  # made after the state was saved, so not known to it
            saver.last_model_path = link
        saver._save_last_checkpoint(trainer, candidates)
