"""A value that the script restores by itself is no edit."""

from support.scripts import fit, killed_after, life
from support.training import Model, loader


class Counting(Model):
    def __init__(self):
        super().__init__()
        self.losses = 0

    def loss(self, batch):
        self.losses += 1
        return super().loss(batch) * self.losses

    def val_dataloader(self):
        return loader(8)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["losses"] = self.losses

    def on_load_checkpoint(self, checkpoint):
        self.losses = checkpoint["losses"]


def test_a_sanity_check_after_the_loading_changes_nothing():
    options = {"model": Counting, "num_sanity_val_steps": 1}
    life(fit, killed_after(6), resume="last", **options)
    resumed = life(fit, resume="last", **options)
    assert resumed.began == 4 and "not exact" not in resumed.said
    assert resumed.weights == life(fit, **options).weights
