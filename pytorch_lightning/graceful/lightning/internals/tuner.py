"""What the learning-rate and batch-size finders borrow from the Trainer, and how they leave it."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from fsspec.core import url_to_fs

from .host import Host

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule

_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches")


def ends_fit_after_search(callback: object) -> bool:
    """As a finder does that the Tuner has added."""
    return bool(getattr(callback, "_early_exit", False))


def note_borrowed(host: Host, finder: object, module: "LightningModule", give_back: ExitStack) -> None:
    trainer = host.trainer
    borrowed = [
        *((trainer, name) for name in ("callbacks", "loggers", *_LIMITS)),
        *((trainer.strategy, name) for name in ("optimizers", "lr_scheduler_configs")),
        (host.loops.epoch_loop, "max_steps"),
    ]
    for owner, name in borrowed:
        give_back.callback(setattr, owner, name, getattr(owner, name))
    if (bar := trainer.progress_bar_callback) is not None and getattr(bar, "is_enabled", False):
        give_back.callback(bar.enable)
    parsing, size_name = host.pl.utilities.parsing, getattr(finder, "_batch_arg_name", None)
    if size_name is not None:
        give_back.callback(parsing.lightning_setattr, module, size_name, parsing.lightning_getattr(module, size_name))


def restore_if_left(host: Host, path: str) -> None:
    """The file in which a finder keeps the Trainer's state."""
    fs, name = url_to_fs(path)
    if fs.exists(name):
        host.trainer._checkpoint_connector.restore(path)
        host.trainer.strategy.remove_checkpoint(path)
