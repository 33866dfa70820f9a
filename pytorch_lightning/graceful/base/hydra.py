"""What Hydra says of the running job, if the script uses it."""

import os
import sys
from typing import NamedTuple


class HydraJob(NamedTuple):
    launch_directory: str
    output_directory: str
    overrides: list[str] | None
    """Of one job of a multirun, whose command line is that of all its jobs."""


def current_hydra_job() -> HydraJob | None:
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    config = module.HydraConfig.get()
    is_multirun = getattr(config.mode, "name", None) == "MULTIRUN"
    overrides = list(config.overrides.task) if is_multirun else None
    return HydraJob(config.runtime.cwd, str(getattr(config.runtime, "output_dir", os.getcwd())), overrides)


def launch_directory() -> str:
    """The working directory, as it was before Hydra changed it."""
    job = current_hydra_job()
    return os.getcwd() if job is None else job.launch_directory
