"""Chooses what saves a stopped run."""

from ..resume.keeper import StopKeeper
from ..slurm import RequeueKeeper, requeue_signal
from ..stopping.run import Keeper, Run


def make_keeper(run: Run) -> Keeper:
    requeue = requeue_signal(run.trainer, run.lightning)
    return StopKeeper(run) if requeue is None else RequeueKeeper(run, requeue)
