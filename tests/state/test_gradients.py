"""Large gradients under manual optimization. Those of several ranks are in tests/cluster."""

import signal
import warnings
from contextlib import suppress

import pytest
import torch
from lightning_graceful import last_report
from lightning_graceful.lightning.following import gradients
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import in_new_process, output, signal_self
from support.training import At, Model, loader, make_trainer, weights


class Manual(Model):
    def __init__(self, clear, every):
        super().__init__(width=8192)
        self.automatic_optimization, self.clear, self.every = False, clear, every

    def training_step(self, batch, batch_idx):
        if batch_idx % self.every == 0:
            self.clear(self)
        self.manual_backward(self.loss(batch))
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()


def fit(clear, every, directory, stop_at=0):
    torch.manual_seed(0)
    model, stop = Manual(clear, every), At("on_train_batch_end", lambda: signal_self(signal.SIGTERM), stop_at)
    trainer = make_trainer(stop, ModelCheckpoint(directory, save_top_k=0), max_epochs=1)
    with warnings.catch_warnings(record=True) as caught, suppress(SystemExit):
        warnings.simplefilter("always")
        trainer.fit(model, loader(), ckpt_path="last")
    return trainer, weights(model), [text for each in caught if "not exact" in (text := str(each.message))]


@pytest.mark.parametrize(
    ("clear", "every", "is_saved", "is_exact"),
    [
        pytest.param(lambda model: model.zero_grad(), 1, False, True, id="spent"),
        pytest.param(lambda model: model.zero_grad(set_to_none=False), 1, False, True, id="cleared in place"),
        pytest.param(lambda model: model.zero_grad(), 2, True, True, id="accumulating"),
        pytest.param(lambda model: None, 1, False, False, id="never cleared"),
    ],
)
def test_only_gradients_that_no_step_has_used_are_saved(clear, every, is_saved, is_exact):
    gradients.SMALL_BYTES = 1000
    trainer, _, _ = fit(clear, every, "saved", stop_at=3)
    (state,) = torch.load(last_report(trainer).checkpoint)["lightning_graceful"]["ranks"]
    assert any(gradient.numel() for gradient in state["bulk"]["gradients"].values()) == is_saved
    _, resumed, warned = fit(clear, every, "saved")
    assert (resumed == fit(clear, every, "reference")[1]) == is_exact
    assert len(warned) == (not is_exact) and all("needed gradients" in text for text in warned)


@pytest.mark.heavy
def test_three_ranks_add_their_gradients_in_the_order_that_they_did():
    """DDP's first step decides the layout of its buckets, and a resume has no such step."""

    class Crossed(Model):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(5))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def training_step(self, batch, batch_idx):
            hidden = batch.sin().repeat(1, 16)
            for number in (3, 0, 4, 1, 2):
                hidden = hidden + self.layers[number](hidden).tanh()
            return super().training_step(batch, batch_idx) + hidden.square().mean()

    def life(directory, stop_at=0):
        torch.manual_seed(0)
        model, stop = Crossed(), At("on_train_batch_end", signal_self, stop_at)
        options = {"strategy": "ddp_fork", "devices": 3, "accumulate_grad_batches": 2}
        with suppress(KeyboardInterrupt):
            make_trainer(stop, ModelCheckpoint(directory), **options).fit(model, loader(96), ckpt_path="last")
        return weights(model), output()

    in_new_process(life, "saved", 4)
    resumed, said = in_new_process(life, "saved")
    assert "Resuming at epoch 0, step 2." in said and resumed == in_new_process(life, "whole")[0]
