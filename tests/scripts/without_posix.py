"""Imports and uses the package with the POSIX-only names taken away."""

import os
import signal

import pytorch_lightning as pl
import torch._dynamo  # noqa: F401
from pytorch_lightning.demos.boring_classes import BoringModel

del os.register_at_fork, signal.SIGHUP, signal.SIGCHLD, signal.SIGKILL, signal.pthread_sigmask, signal.pthread_kill

import lightning_graceful  # noqa: E402

lightning_graceful.configure(on_interrupt="return")
stop = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGINT))
trainer = pl.Trainer(max_epochs=1, callbacks=[stop], logger=False)
trainer.fit(BoringModel())
print(lightning_graceful.last_report(trainer).reason)
