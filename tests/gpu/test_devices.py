"""Stops, kills and errors on a GPU. Each body also runs on the CPU, so that it is known to work.

Only a life touches the device: a process that has started CUDA cannot fork another that uses it.
"""

import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import free_port, in_new_process
from support.scripts import EndsAt, Fitted, killed_after, life
from support.training import At, Model, loader, make_trainer, weights

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
pytestmark = pytest.mark.gpu
# After `is_available`, a CUDA build refuses `ddp_fork` in every job that is forked from here.
needs_gpu = pytest.mark.skipif(not in_new_process(torch.cuda.is_available), reason="there is no CUDA device here")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
STOCK, AUTO = {"": 0}, {"AUTO_RESUME": 1}


class Fused(Model):
    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(8))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, fused=True)


class Recurrent(Model):
    """cuDNN keeps the generator of this dropout to itself."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5)

    def loss(self, batch):
        return super().loss(self.lstm(batch[:, None] / 16)[0][:, 0] + batch)


class WithAverage(Model):
    def on_train_start(self):
        self.average = torch.zeros(4, device=self.device)

    def loss(self, batch):
        self.average = 0.9 * self.average + 0.1 * batch.mean(0)
        return super().loss(batch - self.average)


def train(device, *callbacks, model=Fused, is_mixed=False, fails_with=(), **options):
    """Three epochs of four steps."""
    pl.seed_everything(0, workers=True, verbose=False)
    module, fitted = model(), Fitted()
    start = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: setattr(fitted, "began", trainer.global_step))
    # Mixed precision on the CPU is another type, without a gradient scaler.
    options |= {"precision": "16-mixed"} if is_mixed and device == "cuda" else {}
    trainer = make_trainer(
        start, *callbacks, ModelCheckpoint("saved"), accelerator=device, devices=1, max_epochs=3, **options
    )
    torch.use_deterministic_algorithms(True)
    data = loader(noisy=True, shuffle=True, num_workers=1, pin_memory=device == "cuda")
    try:
        trainer.fit(module, data)
    except fails_with as error:
        return str(error), last_report(trainer), module.calls["on_train_end"]
    fitted.step, fitted.weights = trainer.global_step, weights(module)
    return fitted


def out_of_memory(device):
    return At("on_before_backward", lambda: torch.empty(2**48, dtype=torch.uint8, device=device), nth=7)


def assert_continues_exactly(device, step, **options):
    resumed = life(train, device, env=AUTO, **options)
    assert resumed.began == step and "not exact" not in resumed.said
    assert resumed.weights == life(train, device, env=STOCK, **options).weights


@on_each_device
@pytest.mark.parametrize(("ending", "step"), [(EndsAt(6), 6), (killed_after(6), 4)], ids=["stop", "kill"])
def test_a_stop_and_a_kill_resume_exactly(device, ending, step):
    life(train, device, ending, is_mixed=True, env=AUTO)
    assert_continues_exactly(device, step, is_mixed=True)


@on_each_device
def test_out_of_memory_resumes_exactly(device):
    failed = life(train, device, out_of_memory(device), is_mixed=True, fails_with=RuntimeError, env=AUTO)
    error, report, ends = failed.result
    assert "memory" in error and report.checkpoint.endswith("step=6.ckpt") and ends == 1
    assert_continues_exactly(device, 6, is_mixed=True)


@on_each_device
def test_an_lstm_with_dropout_is_not_disturbed_by_autosaves(device):
    autosaved = life(train, device, model=Recurrent, env={"AUTOSAVE": "0.001 ms"})
    assert autosaved.weights == life(train, device, model=Recurrent, env=STOCK).weights


@on_each_device
def test_an_lstm_with_dropout_resumes_exactly_or_warns(device):
    life(train, device, EndsAt(6), model=Recurrent, env=AUTO)
    resumed = life(train, device, model=Recurrent, env=AUTO)
    is_exact = resumed.weights == life(train, device, model=Recurrent, env=STOCK).weights
    assert resumed.began == 6 and is_exact != ("not exact" in resumed.said)
    assert is_exact or device == "cuda"


@on_each_device
def test_one_rank_of_a_process_group(device):
    backends = At("on_train_start", lambda: print("The backend is", torch.distributed.get_backend()))
    os.environ["MASTER_PORT"] = str(free_port())
    stopped = life(train, device, backends, EndsAt(6), strategy="ddp", env=AUTO)
    assert f"The backend is {'nccl' if device == 'cuda' else 'gloo'}" in stopped.said
    assert_continues_exactly(device, 6, strategy="ddp")


@on_each_device
def test_an_index_out_of_range_ends_well_and_keeps_a_whole_file(device):
    """On a GPU that is a device-side assert, after which nothing can be read from the device."""

    def look_up():
        torch.nn.functional.embedding(torch.tensor([9], device=device), torch.ones(2, 2, device=device)).tolist()

    fault = At("on_before_backward", look_up, nth=7)
    error, report, ends = life(train, device, fault, fails_with=(IndexError, RuntimeError), env=AUTO).result
    assert ("device-side assert" if device == "cuda" else "out of range") in error and ends == 1
    assert (report.checkpoint is None) == (device == "cuda")
    assert not list(Path("saved").glob("*.partial"))
    assert_continues_exactly(device, 4 if device == "cuda" else 6)


@on_each_device
def test_a_run_moves_to_the_cpu_and_back(device):
    options = {"model": WithAverage, "env": AUTO}
    life(train, device, EndsAt(3), **options)
    on_cpu = life(train, "cpu", EndsAt(6), **options)
    back = life(train, device, **options)
    assert "Resuming at epoch 0, step 3" in on_cpu.said and (back.began, back.step) == (6, 12)
