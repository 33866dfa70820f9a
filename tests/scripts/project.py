"""What docs/recipes.md imports. ``END`` in the environment is the rate or fold, step and signal that end a life."""

import json
import os
import signal

from torch.utils.data import DataLoader, Subset

from support import training


class Model(training.Model):
    def __init__(self, rate=None, output_dir=None):
        super().__init__()
        self.save_hyperparameters()

    def _fit_name(self):
        return self.hparams.rate or self.trainer.train_dataloader.dataset.indices[0]

    def on_train_start(self):
        self._note(began=self.global_step)

    def on_train_batch_end(self, *_):
        name, step, signum = json.loads(os.environ.get("END", "[0, 0, 0]"))
        if (name, step) == (self._fit_name(), self.global_step):
            signal.raise_signal(signum)

    def on_train_end(self):
        if not self.trainer.interrupted:
            self._note(weights=training.weights(self))

    def _note(self, **values):
        with open(os.environ["NOTES"], "a") as file:
            print(json.dumps({"fit": self._fit_name(), **values}), file=file)


def loader(fold=0):
    return DataLoader(Subset(training.Rows(20, noisy=True), range(fold, fold + 16)), 4, shuffle=True)
