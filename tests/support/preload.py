"""Prepares a process that jobs are forked from. Import it before torch."""

import multiprocessing
import os

from .other_name import use_other_name
from .quick_import import quick_import

# RES_OPTIONS: torch asks DNS for the name of each loopback connection, and may wait seconds for an answer.
os.environ.update(RES_OPTIONS="attempts:0", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
for name in [name for name in os.environ if name.startswith(("PL_", "SLURM_"))]:
    del os.environ[name]

if os.environ.get("TEST_LIGHTNING") == "lightning.pytorch":
    use_other_name()

_OURS = ("calls", "layers", "patches.teardown", "patches.ranks", "patches.saves", "patches.resume")
# Each of these would otherwise cost every job up to a second.
quick_import("pytorch_lightning", "torch._dynamo", "s3fs", *(f"lightning_graceful.app.{name}" for name in _OURS))
# From Python 3.14 on, workers come from a fork server, and each would import torch anew.
if multiprocessing.get_all_start_methods()[0] == "forkserver":
    multiprocessing.set_forkserver_preload(["support.preload", "support.training"])
