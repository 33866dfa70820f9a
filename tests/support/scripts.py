"""One life of a small script, each in a process of its own, and all that it said."""

import os
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytorch_lightning as pl

from .jobs import Fork, signal_self
from .training import Model, loader, make_trainer, weights

STATE = Path(".lightning_graceful")


class EndsAt(pl.Callback):
    """Sends a signal once ``step`` is done."""

    def __init__(self, step, signum=signal.SIGTERM):
        self.step, self.signum = step, signum

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            signal_self(self.signum)


def killed_after(step):
    return EndsAt(step, signal.SIGKILL)


@dataclass
class Fitted:
    began: int | None = None
    step: int | None = None
    weights: dict = field(default_factory=dict)
    best: str | None = None


def fit(*callbacks, model=Model, data=None, resume=None, seed=0, **options):
    """Three epochs of four steps. With ``data=False`` the model has its own."""
    if seed is not None:
        pl.seed_everything(seed, verbose=False)
    module, fitted = model(), Fitted()
    start = pl.callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: vars(fitted).update(began=trainer.global_step)
    )
    trainer = make_trainer(start, *callbacks, **{"max_epochs": 3, **options})
    trainer.fit(module, loader(shuffle=True) if data is None else data or None, ckpt_path=resume)
    best = getattr(trainer.checkpoint_callback, "best_model_path", None)
    fitted.step, fitted.weights, fitted.best = trainer.global_step, weights(module), best and os.path.relpath(best)
    return fitted


@dataclass
class Life:
    result: object
    said: str

    def __getattr__(self, name):
        return getattr(self.result, name)


def life(function, *args, argv=("train.py",), env=None, **kwargs):
    """``result`` is None if a signal ended it. Warnings are among what it ``said``."""

    def main():
        sys.argv = list(argv)
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", flush=True)
        with suppress(SystemExit):
            return function(*args, **kwargs)

    job = Fork(main, env={f"PL_GRACEFUL_{name}".rstrip("_"): str(value) for name, value in (env or {}).items()})
    job.wait()
    print(job.output)
    return Life(None if job.status == -signal.SIGKILL else job.outcome(), job.output)


def names(directory):
    return sorted(os.listdir(directory))


def tree(directory="."):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*"))
