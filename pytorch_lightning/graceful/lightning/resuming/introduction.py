"""Gives each Trainer call its identity before a launcher starts any rank, and notes how each ``fit`` has ended."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from ...base.log import swallowing
from ...base.settings import SettingError, current_settings, is_enabled
from ...storage.header import Identity, digest
from ..internals.host import callbacks_in
from ..internals.tuner import ends_fit_after_search
from .history import EndedFit, FitHistory
from .identity import CallArguments, identify

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# Plain values on the Trainer, which is how they reach a spawned rank.
_IDENTITY, _OUTPUTS = "_graceful_identity", "_graceful_outputs"
_history = FitHistory()


def identity_of(trainer: "Trainer") -> Identity | None:
    return cast("Identity | None", vars(trainer).get(_IDENTITY))


def is_rehearsal(trainer: "Trainer") -> bool:
    """A ``fast_dev_run``, or the Tuner's search. Neither is a life of any run."""
    return bool(vars(trainer)["fast_dev_run"]) or any(map(ends_fit_after_search, callbacks_in(trainer)))


def is_pruning(error: BaseException | None) -> bool:
    """A sweep's way to end a trial on purpose."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


@contextmanager
def introduced(trainer: "Trainer", arguments: Sequence[object]) -> Iterator[None]:
    """``arguments`` are those that Lightning passes on from the public call."""
    call = None
    vars(trainer).pop(_IDENTITY, None)
    with swallowing("work out the call's identity"):
        call = _introduce(trainer, arguments)
    identity, is_counted = identity_of(trainer), trainer.state.fn == "fit" and not is_rehearsal(trainer)
    is_pruned = False
    try:
        yield
    except BaseException as error:
        is_pruned = is_pruning(error)
        raise
    finally:
        vars(trainer).pop(_IDENTITY, None)
        if call is not None and identity is not None and is_counted:
            is_finished = is_pruned or not trainer.interrupted
            data = {} if is_finished else call.data_digests()
            _history.add(EndedFit(identity, vars(trainer)[_OUTPUTS], data, is_finished))


def _introduce(trainer: "Trainer", arguments: Sequence[object]) -> CallArguments | None:
    try:
        if not is_enabled():
            return None
        run_id = current_settings().run_id
    except SettingError:  # the call itself reports it
        return None
    datamodules = (
        each for each in arguments if any(kind.__name__ == "LightningDataModule" for kind in type(each).__mro__)
    )
    paths = [str(each) for each in arguments if isinstance(each, str | os.PathLike)]
    call = CallArguments(trainer.lightning_module, next(datamodules, None), arguments[1], paths[0] if paths else None)
    if trainer.state.fn != "fit" and call.ckpt_path != "last":
        return None
    outputs = vars(trainer).setdefault(_OUTPUTS, _outputs(trainer))  # a first `fit` fills in missing directories
    identity = identify(call, (trainer.max_steps, trainer.max_epochs), run_id)
    is_fit = trainer.state.fn == "fit"
    vars(trainer)[_IDENTITY] = _history.place(identity, outputs) if is_fit else _history.for_evaluation(identity)
    return call


def _outputs(trainer: "Trainer") -> str:
    named = [vars(each).get(name) for each in trainer.checkpoint_callbacks for name in ("dirpath", "filename")]
    return digest(repr([trainer.default_root_dir, *named]))
