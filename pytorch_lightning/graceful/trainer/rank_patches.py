"""The layer "ranks": where a rank joins the others, and the further places at which they agree."""

from collections.abc import Callable
from functools import cache
from multiprocessing.process import BaseProcess
from subprocess import Popen

from ..ranks.children import CHILDREN
from ..ranks.group import Group
from ..ranks.spawned import start_process
from ..stopping.peers import Point
from ..stopping.run import Run, current_run
from ..torch_internals.collectives import RELIED_ON
from .namespace import Namespace
from .patch import EPOCH, EVALUATION, FIT, PREDICTION, Original, Patch, during_run


def _connect(run: Run, prepare_data: Original, connector: object) -> None:
    """``prepare_data`` is the first of the user's code to run once the process group exists."""
    if isinstance(run.peers, Group):
        run.peers.connect()
    prepare_data(connector)


def _observe(run: Run, observe: Original, processes: list[Popen[bytes]]) -> None:
    observe(CHILDREN.adopt(processes, first_rank=run.trainer.node_rank * (len(processes) + 1) + 1))


def _start_process(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    return lambda process: start_process(process, lambda: start(process))


def _skip(run: Run, original: Original, loop: object) -> None:
    """Lightning's broadcast before every batch."""


def _end_evaluation(run: Run, original: Original, loop: object) -> object:
    """With uneven data, this is the one safe point that every rank reaches before the epoch's collectives."""
    run.in_evaluation(Point.END_OF_EVALUATION)
    return original(loop)


def _reads_should_stop(original: Original) -> Original:
    def agree_first(*args: object) -> object:
        run = current_run()
        if run is not None and isinstance(run.peers, Group) and run.is_between_hooks:
            run.peers.agree_on_should_stop()
        return original(*args)

    return agree_first


_AT_EVERY_STEP = tuple(Patch(f"{EPOCH}.{name}", "self", _reads_should_stop) for name in ("on_advance_end", "done"))


@cache
def agree_at_every_step(lightning: Namespace) -> None:
    """Applied by the first run on ranks, so that a single process does not pay for it."""
    for patch in _AT_EVERY_STEP:
        patch.apply(lightning)


_LAUNCHERS = ".strategies.launchers"

PATCHES = (
    Patch(".trainer.connectors.data_connector:_DataConnector.prepare_data", "self", during_run(_connect)),
    Patch(f"{_LAUNCHERS}.subprocess_script:_launch_process_observer", "child_processes", during_run(_observe)),
    Patch("multiprocessing.process:BaseProcess.start", "self", _start_process),
    Patch(f"{EPOCH}._broadcast_sigterm_tensor", "self", during_run(_skip), is_optional=True),
    Patch(f"{EVALUATION}.on_run_end", "self", during_run(_end_evaluation)),
    Patch(f"{PREDICTION}.on_run_end", "self", during_run(_end_evaluation)),
    *(patch._replace(wrap=None) for patch in _AT_EVERY_STEP),
    Patch(f"{FIT}.done", "self", _reads_should_stop),
    Patch(f"{_LAUNCHERS}:_MultiProcessingLauncher.launch", "self function ._already_fit ._start_method"),
    *(Patch(target, parameters) for target, parameters in RELIED_ON.items()),
)
