"""Orders ``AsyncCheckpointIO``'s removals behind its writes, so that an old checkpoint outlasts the new one's write."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from ...base.seam import Seam

if TYPE_CHECKING:
    from pytorch_lightning.plugins.io import AsyncCheckpointIO

ASYNC_SAVE = Seam(".plugins.io:AsyncCheckpointIO.save_checkpoint", "self ._executor ._error")
ASYNC_REMOVE = Seam(".plugins.io:AsyncCheckpointIO.remove_checkpoint", "self")


def remove_after_writes(plugin: "AsyncCheckpointIO", remove: Callable[[], object]) -> None:
    """Queues ``remove`` on the plugin's one thread. After a failed write it is skipped, as the old file is needed."""

    def remove_unless_failed() -> None:
        if plugin._error is None:
            remove()

    executor = plugin._executor
    if executor is None or executor._shutdown:
        remove_unless_failed()
    else:
        executor.submit(remove_unless_failed).add_done_callback(partial(_keep_error, plugin))


def _keep_error(plugin: "AsyncCheckpointIO", removal: Future[None]) -> None:
    """The plugin raises it at its next save or at its teardown, as it does a write's."""
    plugin._error = plugin._error or removal.exception()
