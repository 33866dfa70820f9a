"""Each function of torch that a layer patches, and those that it only calls. They are checked before it applies."""

import torch.distributed as dist

from ..seam import Seam

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_POOL = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
INIT_FN = 9  # its place in the argument list of `_worker_loop`

BUILD_ITERATOR = Seam(f"{_ITERATOR}.__init__", "self loader")
RESET_ITERATOR = Seam(f"{_ITERATOR}._reset", "self loader")
START_PROCESS = Seam("multiprocessing.process:BaseProcess.start", "self")

CALLED_BY_WORKERS = [
    Seam(
        f"{_POOL}.__init__",
        "self loader ._workers ._index_queues ._worker_result_queue ._workers_done_event ._shutdown",
    ),
    Seam(f"{_POOL}._try_get_data", "self timeout"),
    Seam("torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler", "._SIGCHLD_handler_set"),
    Seam("torch.utils.data._utils.signal_handling:_remove_worker_pids"),
    Seam("torch.utils.data._utils.worker:_worker_loop", "_ " * INIT_FN + "init_fn"),
    Seam("torch.multiprocessing:_prctl_pr_set_pdeathsig"),
]
CALLED_BY_RANKS = [
    Seam("torch.distributed.distributed_c10d:_get_default_store", is_optional=not dist.is_available()),
    Seam("torch.distributed:Store.append", is_optional=not dist.is_available()),
]
CALLED_BY_RESUME = [
    Seam(RESET_ITERATOR.target, "self loader first_iter"),
    Seam(f"{_ITERATOR}._next_index", "self"),
    Seam(f"{_POOL}._get_data", "self"),
]
