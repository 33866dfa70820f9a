"""Does once, in the process that jobs are forked from, what each job's first ``fit`` would otherwise pay for."""

import gc
import logging
import os
import tempfile
import warnings
from functools import cache
from unittest.mock import patch

import torch
from lightning_fabric.utilities import registry

from .training import Model, loader, make_trainer


def warm_up():
    registry.entry_points = cache(registry.entry_points)  # it reads every installed package's metadata
    if torch.version.cuda is None:  # after a fit, a CUDA build refuses `ddp_fork` in forked jobs, even with no GPU
        _fit_once()
    gc.freeze()


def _fit_once():
    logging.disable(logging.INFO)
    # Switched off, so that each job still finds Lightning unpatched.
    with patch.dict(os.environ, PL_GRACEFUL="0"), tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make_trainer(default_root_dir=root, max_epochs=4).fit(Model(), loader(shuffle=True), loader(8))
    logging.disable(logging.NOTSET)
