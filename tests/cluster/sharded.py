"""Two ranks on CPUs under a sharded strategy, forked from a process that has done the imports."""

import os
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
import torch.distributed.checkpoint
from lightning_graceful import last_report
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed import fsdp
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader

from support.jobs import Fork, free_port, signal_self
from support.training import At, make_trainer

BATCHES, EPOCHS = 6, 2


class FSDPOnCpu(FSDPStrategy):
    """Lightning refuses a CPU only to the class itself."""

    def _setup_model(self, model):
        layers = fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear})
        return fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True, auto_wrap_policy=layers
        )


class DeepSpeedOnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment

    @property
    def root_device(self):
        return torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def prepare_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.comm.torch  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo serves, and nothing is compiled


def deepspeed(stage):
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "logging_batch_size_per_gpu": 4}
    return DeepSpeedOnCpu(stage=stage, process_group_backend="gloo", **small)


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp2": lambda: ModelParallelStrategy(2, 1),
    "fsdp2 to one file": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
    "tensor parallel": lambda: ModelParallelStrategy(1, 2),
    "fsdp1": lambda: FSDPOnCpu(state_dict_type="sharded"),
    "deepspeed 1": lambda: deepspeed(1),
    "deepspeed 2": lambda: deepspeed(2),
    "deepspeed 3": lambda: deepspeed(3),
}


@dataclass
class Plan:
    strategy: str
    fault: tuple | None = None  # the victims' hook, which call of it, and a signal or an action
    victims: str = "1"
    manual_every: int = 0  # with manual optimization, the batches of one step
    width: int = 16
    saver: dict = field(default_factory=lambda: {"save_top_k": 0})
    trainer: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


@dataclass
class Life:
    losses: list
    warned: list
    source: str | None
    saved: str | None
    failed_steps: list


class Model(pl.LightningModule):
    def __init__(self, plan, note_loss):
        super().__init__()
        self.plan, self.note_loss, self.automatic_optimization = plan, note_loss, not plan.manual_every
        self.up, self.down = torch.nn.Linear(8, plan.width), torch.nn.Linear(plan.width, 8)

    def configure_model(self):
        if self.plan.strategy.startswith("fsdp2"):
            fsdp.fully_shard(self.up, mesh=self.device_mesh["data_parallel"])
            fsdp.fully_shard(self.down, mesh=self.device_mesh["data_parallel"])
        elif self.plan.strategy == "tensor parallel":
            layout = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(self, self.device_mesh["tensor_parallel"], layout)

    def loss(self, batch):
        return (self.down(torch.nn.functional.dropout(self.up(batch), 0.3, self.training)) - batch).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.note_loss((self.current_epoch * BATCHES + batch_idx, loss.item()))
        if self.automatic_optimization:
            return loss
        if batch_idx % self.plan.manual_every == 0:
            self.optimizers().zero_grad()
        self.manual_backward(loss)
        if (batch_idx + 1) % self.plan.manual_every == 0:
            self.optimizers().step()
        return None

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def _rank(plan, directory):
    pl.seed_everything(0)
    replicas = 1 if plan.strategy == "tensor parallel" else 2
    rows, losses = torch.randn(4 * BATCHES * replicas, 8), []
    callbacks = [ModelCheckpoint(directory, **plan.saver)]
    hook, nth, action = plan.fault if plan.fault and os.environ["LOCAL_RANK"] in plan.victims else (None, 0, None)
    callbacks.append(At(hook, (lambda: signal_self(action)) if isinstance(action, signal.Signals) else action, nth))
    options = {"max_epochs": EPOCHS, "limit_val_batches": 3} | plan.trainer
    trainer = make_trainer(*callbacks, devices=2, strategy=STRATEGIES[plan.strategy](), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loaders = DataLoader(rows, 4, shuffle=True), DataLoader(rows, 4)
            trainer.fit(Model(plan, losses.append), *loaders, ckpt_path="last")
        except BaseException:
            if plan.fault is None:
                raise
    report = last_report(trainer)
    warned = [text for warning in caught if "not exact" in (text := str(warning.message)) or "damaged" in text]
    failed = [f"{step.name}: {step.error}" for step in getattr(report, "steps", ()) if step.error]
    source = trainer.ckpt_path and os.path.basename(trainer.ckpt_path)
    return Life(losses, warned, source, getattr(report, "checkpoint", None), failed)


def start(plan, directory="saved", run=_rank):
    env = {"MASTER_PORT": str(free_port()), **plan.env}
    return [Fork(run, plan, directory, env=env | {"LOCAL_RANK": str(rank)}) for rank in range(2)]


def live(plan, directory="saved"):
    """What each rank saw."""
    ranks = start(plan, directory)
    try:
        return [rank.result() for rank in ranks]
    finally:
        with suppress(FileNotFoundError):  # it has been waited for
            ranks[1].wait()
