"""Three faults in a script that knows nothing of us. Usage: faults.py PACKAGE FAULT..."""

import multiprocessing
import os
import signal
import sys
import traceback
from importlib import import_module

import torch
from torch.utils.data import DataLoader

pl = import_module(sys.argv[1])


class Model(pl.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.weight, self.ends = fault, torch.nn.Parameter(torch.ones(1)), 0

    def training_step(self, batch, batch_idx):
        if batch_idx == 3 and self.fault != "fork-interrupt":
            raise ValueError("original")
        return (self.weight * batch).sum()

    def on_train_end(self):
        self.ends += 1

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0.01)


def break_hook(*args):
    raise OSError("chained")


def interrupt_at_fork(number):
    def count():
        forks.append(None)
        if len(forks) == number:
            os.killpg(os.getpid(), signal.SIGINT)

    assert os.getpid() == os.getsid(0) > 1, "start this script in a session of its own"
    forks = []
    os.register_at_fork(after_in_parent=count)


multiprocessing.set_start_method("fork")  # one of the faults is in a fork
for fault in sys.argv[2:]:
    if fault == "fork-interrupt":
        interrupt_at_fork(15)
    callbacks = [pl.callbacks.LambdaCallback(on_exception=break_hook)] * (fault == "broken-hook")
    model, outcome = Model(fault), "nothing"
    trainer = pl.Trainer(max_epochs=3, callbacks=callbacks, logger=False, enable_progress_bar=False)
    try:
        trainer.fit(model, DataLoader(torch.rand(200), batch_size=10, num_workers=10))
    except BaseException as error:
        outcome = repr(error) + " + hook" * ("OSError: chained" in traceback.format_exc())
    print(f"{fault}: {outcome}, on_train_end {model.ends}x", flush=True)
print("ours is loaded:", "lightning_graceful" in sys.modules)
