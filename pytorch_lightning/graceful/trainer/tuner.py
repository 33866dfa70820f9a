"""The learning-rate and batch-size finders borrow the Trainer, and do not give all of it back when they are stopped."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs

from ..stopping.request import Phase
from ..stopping.run import Run
from ..stopping.shadowing import shadowed
from .leftovers import end_restart

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches")


def search(
    run: Run, original: Callable[..., object], finder: object, trainer: "Trainer", module: "LightningModule"
) -> None:
    give_back = ExitStack()
    with suppress(Exception):  # our notes are not worth a run
        _borrow(run, finder, module, give_back)
    saved_paths: list[str] = []
    first_save = ExitStack()
    run.is_tuning = True
    try:
        with run.request.during(Phase.WORKING), first_save:
            # Its first act is to save the Trainer's state, under a name that only it knows.
            note = partial(_note_first_save, trainer, first_save, saved_paths)
            first_save.enter_context(shadowed(trainer, "save_checkpoint", note))
            original(finder, trainer, module)
    except run.host.tuner_exit:
        raise
    except BaseException:
        with run.request.during(Phase.SHIELDED), suppress(Exception):  # the exception at hand is the one that matters
            give_back.close()
            for path in saved_paths if trainer.world_size == 1 else ():
                _restore_if_left(trainer, path)
            end_restart(trainer.fit_loop)
        raise
    finally:
        run.is_tuning = False


def _note_first_save(trainer: "Trainer", shadowing: ExitStack, paths: list[str], path: str) -> None:
    shadowing.close()
    trainer.save_checkpoint(path)
    paths.append(path)


def _restore_if_left(trainer: "Trainer", path: str) -> None:
    fs, name = url_to_fs(path)
    if fs.exists(name):
        trainer._checkpoint_connector.restore(path)
        trainer.strategy.remove_checkpoint(path)


def _borrow(run: Run, finder: object, module: "LightningModule", undo: ExitStack) -> None:
    trainer = run.trainer
    borrowed = [
        *((trainer, name) for name in ("callbacks", "loggers", *_LIMITS)),
        *((trainer.strategy, name) for name in ("optimizers", "lr_scheduler_configs")),
        (trainer.fit_loop.epoch_loop, "max_steps"),
    ]
    for owner, name in borrowed:
        undo.callback(setattr, owner, name, getattr(owner, name))
    if (bar := trainer.progress_bar_callback) is not None and getattr(bar, "is_enabled", False):
        undo.callback(bar.enable)
    parsing, size_name = run.lightning.pl.utilities.parsing, getattr(finder, "_batch_arg_name", None)
    if size_name is not None:
        undo.callback(parsing.lightning_setattr, module, size_name, parsing.lightning_getattr(module, size_name))
