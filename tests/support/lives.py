"""One process of a case: it keeps a diary that survives a kill, and meets the next of the run's faults."""

import json
import os
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import lightning_graceful
import pytorch_lightning as pl
import torch
from lightning_graceful.app.check.checksum import checksum

from .cases import Case, Model

HOOKS = (
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_batch_start",
    "on_validation_end",
    "on_train_epoch_end",
)
STOPS = ("SIGINT", "SIGTERM")
# These count changes to files, where the others count hooks.
FILE_FAULTS = ("kill at file", "kill in write")
CRASHES = ("kill", "kill soon", "error", *FILE_FAULTS)
_CHANGES = ("open", "os.rename", "os.remove", "os.symlink", "os.truncate", "os.chmod")


def diary(rank=0):
    path = Path(f"diary-{rank}")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Life:
    """No object of the run refers to this one, or a resume would restore its counters."""

    current = None

    def __init__(self, faults, may_die_while_finishing):
        met = sum(entry[0] == "fault" for rank in (0, 1) for entry in diary(rank))
        self.kind, self.nth, self.victim = faults[met] if met < len(faults) else (None, None, None)
        self.may_die_while_finishing = may_die_while_finishing
        self.hooks = self.changes = 0
        self.diary = self.timer = None

    def begin(self, rank):
        self.rank, self.pid = rank, os.getpid()
        self.diary = os.open(f"diary-{rank}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: "not exact" in str(text) and self.note("warning", str(text))
        sys.addaudithook(self.audit)

    def note(self, *entry):
        os.write(self.diary, f"{json.dumps(entry)}\n".encode())

    def hook(self, name):
        self.hooks += 1
        if self.kind not in FILE_FAULTS and self.hooks == self.nth:
            self.strike(name)

    def audit(self, event, arguments):
        if event in _CHANGES and os.getpid() == self.pid:
            path = os.path.abspath(str(arguments[0]))
            is_change = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_change and path.startswith(os.getcwd()):
                self.changes += 1
                if self.kind in FILE_FAULTS and self.changes == self.nth:
                    self.strike(f"{event} {os.path.relpath(path)}")

    def strike(self, place):
        if self.rank != self.victim:
            return
        self.note("fault", self.kind, place)
        if self.kind in STOPS:
            signal.raise_signal(signal.Signals[self.kind])
        elif self.kind == "error":
            raise RuntimeError("a fault that the test has placed")
        elif self.kind == "kill soon":
            self.timer = threading.Timer(self.nth % 10 / 1000, signal.raise_signal, [signal.SIGKILL])
            self.timer.start()
        elif self.kind == "kill in write":  # the kernel ends the process in the write that passes the limit
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            self.limit_files(12_000)
        else:
            signal.raise_signal(signal.SIGKILL)

    def limit_files(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def finish(self):
        """For a finished run, "last" means what it means in stock Lightning, which need not be exact."""
        if self.timer:
            self.timer.cancel()
        self.limit_files(resource.RLIM_INFINITY)
        if not self.may_die_while_finishing:
            self.nth = None


class Witness(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        Life.current.begin(trainer.global_rank)

    def on_train_start(self, trainer, pl_module):
        Life.current.note("start", trainer.global_step)

    def on_train_end(self, trainer, pl_module):
        if not trainer.interrupted:
            Life.current.finish()
            Life.current.note("trained")

    def teardown(self, trainer, pl_module, stage):
        life, saver = Life.current, trainer.checkpoint_callback
        weights = checksum(pl_module.state_dict())
        folders = trainer.logger.log_dir if trainer.is_global_zero else None, saver and saver.dirpath
        life.note("end", weights, *folders, saver and os.path.basename(saver.best_model_path), life.hooks, life.changes)


def _witnessed(name):
    def hook(self, trainer, pl_module, *args, **kwargs):
        if name == "on_train_batch_end":
            outputs, batch, index = args
            step = [trainer.global_step, checksum(batch), checksum(outputs), checksum(pl_module.state_dict())]
            Life.current.note("batch", trainer.current_epoch, index, *step)
        if not trainer.sanity_checking:
            Life.current.hook(name)

    return hook


for _name in HOOKS:
    setattr(Witness, _name, _witnessed(_name))


def live(case, faults=(), **trainer_options):
    """The same command in every life."""
    torch.set_num_threads(1)
    Life.current = Life(faults, case.auto_resume and "dirpath" not in (case.checkpoint or {}))
    lightning_graceful.configure(auto_resume=case.auto_resume, autosave="0.001 ms" if case.autosave else "off")
    pl.seed_everything(0, workers=True, verbose=False)
    trainer = case.make_trainer(Witness(), **trainer_options)
    trainer.fit(Model(case), ckpt_path=None if case.auto_resume else "last")


if __name__ == "__main__":  # under torchrun
    _case, _faults, _options = json.loads(sys.argv[1])
    live(Case(**_case), _faults, **_options)
