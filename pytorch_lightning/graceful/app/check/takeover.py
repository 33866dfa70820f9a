"""Takes over Lightning inside a checked script: its files go to scratch, and its first ``fit`` is cut short."""

from __future__ import annotations

import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from ... import configure, last_report
from ...base.log import debug
from ...lightning.internals.host import callbacks_in
from ...lightning.internals.loops import Loops
from ...lightning.internals.tuner import ends_fit_after_search
from ...storage.native_writers import report_native_writes
from .checksum import checksum
from .journal import start_journal
from .life import BatchRecord, Ending, Life
from .silent_logger import SilentLogger

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

EPOCHS = 3
TRAINING_BATCHES = 10
EVALUATION_BATCHES = 2


def take_over(lightning: ModuleType) -> None:
    life = Life.current()
    life.root.mkdir(exist_ok=True)
    start_journal()
    report_native_writes()
    _redirect(lightning.Trainer, "__init__", "default_root_dir", lambda _: life.root)
    _redirect(lightning.Trainer, "save_checkpoint", "filepath", _within_scratch)
    _redirect(lightning.profilers.Profiler, "__init__", "dirpath", lambda _: life.root)
    for saver in (lightning.callbacks.ModelCheckpoint, lightning.callbacks.OnExceptionCheckpoint):
        _redirect(saver, "__init__", "dirpath", lambda _: life.checkpoints)
    # Python skips `__init__` for an object of another class, and some loggers go online there.
    any_logger = lightning.loggers.Logger.__base__
    any_logger.__new__ = staticmethod(lambda *args, **kwargs: SilentLogger())
    lightning.loggers.Logger.register(SilentLogger)
    lightning.Trainer.fit = _checked(lightning, lightning.Trainer.fit)


def _redirect(owner: type, method: str, parameter: str, change: Callable[[object], Path]) -> None:
    original = getattr(owner, method)

    @wraps(original)
    def redirected(*args: object, **kwargs: object) -> object:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments[parameter] = str(change(call.arguments.get(parameter)))
        return original(*call.args, **call.kwargs)

    setattr(owner, method, redirected)


def _within_scratch(given: object) -> Path:
    life, path = Life.current(), Path(os.path.abspath(str(given)))
    return path if path.is_relative_to(life.run) else life.root / path.name


def _checked(lightning: ModuleType, fit: Callable[..., None]) -> Callable[..., None]:
    @wraps(fit)
    def checked_fit(trainer: Trainer, *args: object, **kwargs: object) -> None:
        life = Life.current()
        configure(checkpoint=True, auto_resume=False, autosave="off", resume="off", state_dir=life.state_dir)
        if any(map(ends_fit_after_search, callbacks_in(trainer))):
            return fit(trainer, *args, **kwargs)  # the Tuner's search, not yet the training
        try:
            call = inspect.signature(fit).bind(trainer, *args, **kwargs)
            call.arguments["ckpt_path"], trainer.ckpt_path = life.resume_from, None
            script_saves = bool(trainer.checkpoint_callbacks)
            _prepare(lightning, trainer)
            try:
                fit(*call.args, **call.kwargs)
            except SystemExit:
                if not trainer.received_sigterm:
                    raise
            if trainer.is_global_zero:
                report = last_report(trainer)
                life.end(Ending(trainer.interrupted, report.checkpoint if report else None, script_saves))
        except BaseException as error:
            debug("The checked life has failed.", error)
            traceback.print_exc()
            _leave(1)
        _leave(0)

    return checked_fit


def _leave(status: int) -> NoReturn:
    """Ends the process at once. What follows ``fit``, even in a ``finally``, might publish a barely trained model."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _prepare(lightning: ModuleType, trainer: Trainer) -> None:
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        raise ValueError("A run with fast_dev_run is never saved. Check the script without it.")
    # max_epochs stays, because schedules are computed from it.
    batches = max(TRAINING_BATCHES, 3 * trainer.accumulate_grad_batches)
    trainer.limit_train_batches = _at_most(trainer.limit_train_batches, batches)
    trainer.limit_val_batches = _at_most(trainer.limit_val_batches, EVALUATION_BATCHES)
    interval = getattr(trainer, "val_check_interval", None)  # none for validation by the clock
    if isinstance(interval, int) and interval > trainer.limit_train_batches:
        trainer.val_check_interval = 1.0
    trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
    Loops(trainer).drop_minimums()

    # It has no state that a resume could restore, and a spawned rank can unpickle it.
    probe = lightning.Callback()
    probe.on_train_batch_end, probe.on_train_epoch_end = _after_batch, _after_epoch
    callbacks_in(trainer).append(probe)
    if not trainer.checkpoint_callbacks:
        callbacks_in(trainer).append(lightning.callbacks.ModelCheckpoint(save_top_k=0))


def _at_most(limit: float, batches: int) -> int:
    is_fraction = isinstance(limit, float) and 0 < limit <= 1
    return batches if is_fraction else min(int(limit), batches)


def _after_batch(trainer: Trainer, module: LightningModule, outputs: object, batch: object, index: int) -> None:
    life = Life.current()
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    weights = {name: checksum(value) for name, value in module.state_dict().items()}
    step = BatchRecord(trainer.current_epoch, index, trainer.global_step, checksum(batch), checksum(loss), weights)
    life.record(trainer.global_rank, step)
    if life.stop_after is not None and step.place >= life.stop_after:
        _stop_once()


@cache
def _stop_once() -> None:
    signal.raise_signal(signal.SIGTERM)


def _after_epoch(trainer: Trainer, module: LightningModule) -> None:
    if trainer.current_epoch + 1 >= EPOCHS:
        trainer.should_stop = True
