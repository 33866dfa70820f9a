"""The layer "ranks": where a rank joins the others, and the further places at which they agree."""

from collections.abc import Callable
from multiprocessing.process import BaseProcess
from subprocess import Popen

from ...base.torch_internals import seams as torch_seams
from ...control.peers import Point
from ...control.ranks.children import CHILDREN
from ...control.ranks.group import Group
from ...lightning.internals import seams
from ...lightning.run import Run, current_run
from ...lightning.spawned import start_process
from ..patch import Method, Patch, during_run


def _connect(run: Run, prepare_data: Method, connector: object) -> None:
    """``prepare_data`` is the first of the user's code to run once the process group exists."""
    if isinstance(run.peers, Group):
        run.peers.connect()
    prepare_data(connector)


def _observe(run: Run, observe: Method, processes: list[Popen[bytes]]) -> None:
    observe(CHILDREN.adopt(processes, first_rank=run.trainer.node_rank * (len(processes) + 1) + 1))


def _start_process(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    return lambda process: start_process(process, lambda: start(process))


def _skip(run: Run, original: Method, loop: object) -> None:
    """Lightning's broadcast before every batch."""


def _end_evaluation(run: Run, original: Method, loop: object) -> object:
    """With uneven data, this is the one safe point that every rank reaches before the epoch's collectives."""
    run.safe_points.in_evaluation(Point.END_OF_EVALUATION)
    return original(loop)


def _reads_should_stop(original: Method) -> Method:
    def agree_first(*args: object) -> object:
        run = current_run()
        if run is not None and isinstance(run.peers, Group) and run.safe_points.are_open:
            run.peers.agree_on_should_stop()
        return original(*args)

    return agree_first


PATCHES = (
    Patch(seams.PREPARE_DATA, during_run(_connect)),
    Patch(seams.OBSERVE_RANKS, during_run(_observe)),
    Patch(torch_seams.START_PROCESS, _start_process),
    Patch(seams.BROADCAST_SIGTERM, during_run(_skip)),
    Patch(seams.END_EVALUATION, during_run(_end_evaluation)),
    Patch(seams.END_PREDICTION, during_run(_end_evaluation)),
    *(Patch(seam, _reads_should_stop) for seam in (seams.AFTER_BATCH, seams.IS_EPOCH_DONE, seams.IS_FIT_DONE)),
    *map(Patch, seams.CALLED_BY_RANKS + torch_seams.CALLED_BY_RANKS),
)
