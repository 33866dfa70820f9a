"""The learning-rate and batch-size finders borrow the Trainer, and do not give all of it back when they are stopped."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from ..base.log import swallowing
from ..base.shadowing import shadowed
from .internals.tuner import note_borrowed, restore_if_left
from .run import Run

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


def search(
    run: Run, original: Callable[..., object], finder: object, trainer: "Trainer", module: "LightningModule"
) -> None:
    give_back = ExitStack()
    with swallowing("note what the search borrows"):
        note_borrowed(run.host, finder, module, give_back)
    saved_paths: list[str] = []
    first_save = ExitStack()
    with run.safe_points.tuning():
        try:
            with run.request.working(), first_save:
                # Its first act is to save the Trainer's state, under a name that only it knows.
                note = partial(_note_first_save, trainer, first_save, saved_paths)
                first_save.enter_context(shadowed(trainer, "save_checkpoint", note))
                original(finder, trainer, module)
        except run.host.tuner_exit:
            raise
        except BaseException:
            with run.request.shielded(), swallowing("give back what the search has borrowed"):
                give_back.close()
                for path in saved_paths if trainer.world_size == 1 else ():
                    restore_if_left(run.host, path)
                run.host.loops.end_restart()
            raise


def _note_first_save(trainer: "Trainer", shadowing: ExitStack, paths: list[str], path: str) -> None:
    shadowing.close()
    trainer.save_checkpoint(path)
    paths.append(path)
