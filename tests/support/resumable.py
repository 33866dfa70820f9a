"""One run that can be stopped and resumed, with a record of all that a resume must get right."""

import signal
import warnings
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.callbacks import ModelCheckpoint

from .jobs import in_new_process, signal_self
from .training import Model, Spy, loader, make_trainer, rows_of, weights

STOP_HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_batch_start", "on_train_epoch_end")


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer, schedulers = super().configure_optimizers(), torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.9, patience=0, threshold=0.5)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.5), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Record(pl.Callback):
    """A validation enters the record only once it is whole."""

    def __init__(self):
        self.events, self.validation = [], []

    def state_dict(self):
        return {}  # each life has a record of its own

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.fit_loop.epoch_progress.current.started == trainer.current_epoch:  # a resume calls it again
            self.events.append(("epoch", trainer.current_epoch))

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.events.append(("batch", batch_idx, trainer.global_step, rate, rows_of(batch).tolist()))

    def on_validation_start(self, trainer, pl_module):
        self.validation = []

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, *args):
        self.validation.append(batch.tolist())

    def on_validation_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            self.events.append(("validation", trainer.global_step, self.validation, self.metrics(trainer)))

    def on_train_epoch_end(self, trainer, pl_module):
        self.events.append(("epoch end", self.metrics(trainer)))

    def metrics(self, trainer):
        return {name: value.item() for name, value in trainer.callback_metrics.items()}


class Stopper(Spy):
    """Sends a signal at the first place that ``wanted`` accepts."""

    def __init__(self, wanted, signum=signal.SIGINT):
        super().__init__()
        self.wanted, self.signum, self.places, self.stopped_at = wanted, signum, [], None

    def called(self, hook, trainer):
        is_repeated = hook == STOP_HOOKS[0] and trainer.fit_loop.epoch_progress.current.started > trainer.current_epoch
        if hook in STOP_HOOKS and not (trainer.sanity_checking or is_repeated):
            epoch_loop = trainer.fit_loop.epoch_loop
            in_validation = epoch_loop.val_loop.batch_progress.current.ready if trainer.validating else 0
            place = (hook, epoch_loop.total_batch_idx, in_validation)
            self.places.append(place)
            if self.stopped_at is None and self.wanted(place):
                self.stopped_at = place
                signal_self(self.signum)


@dataclass
class Leg:
    events: list
    weights: dict
    places: list
    stopped_at: tuple
    checkpoint: str
    warnings: list


@dataclass
class Recipe:
    train: object = lambda: loader(noisy=True, shuffle=True)
    validation: object = lambda: loader(8, noisy=True)
    model: object = Scheduled
    callbacks: object = list
    options: dict = field(default_factory=dict)

    def leg(self, seed=0, resume=None, stop=lambda place: False):
        return in_new_process(self.run, seed, resume, stop)

    def run(self, seed=0, resume=None, stop=lambda place: False):
        pl.seed_everything(seed, workers=True)
        model, record, stopper = self.model(), Record(), Stopper(stop)
        options = {"num_sanity_val_steps": 1, **self.options}
        trainer = make_trainer(record, stopper, *self.callbacks(), ModelCheckpoint("saved"), **options)
        checkpoint = None
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                trainer.fit(model, self.train(), self.validation(), ckpt_path=resume)
            except (KeyboardInterrupt, SystemExit):
                checkpoint = saved_at_the_stop(trainer)
        ours = [str(warning.message) for warning in warned if "not exact" in str(warning.message)]
        if checkpoint:
            torch.load(checkpoint, weights_only=True)
        return Leg(record.events, weights(model), stopper.places, stopper.stopped_at, checkpoint, ours)


def after_batch(number):
    return lambda place: place[:2] == ("on_train_batch_end", number)


def saved_at_the_stop(trainer):
    report = last_report(trainer)
    if report is None:  # stock Lightning saves nothing, so it is helped that far, and has to fail at the resume
        trainer.save_checkpoint("saved/stock.ckpt")
        return "saved/stock.ckpt"
    assert report.reason != "failed" and {step.outcome for step in report.steps} == {"done"}, report
    return report.checkpoint


def assert_same(legs, whole):
    where = [leg.stopped_at for leg in legs]
    assert not [warning for leg in legs for warning in leg.warnings], ([leg.warnings for leg in legs], where)
    events = [event for leg in legs for event in leg.events]
    for number, (got, expected) in enumerate(zip(events, whole.events, strict=False)):
        assert got == expected, f"event {number} differs:\n{got}\n{expected}\n{where}"
    assert len(events) == len(whole.events), where
    assert legs[-1].weights == whole.weights, where
