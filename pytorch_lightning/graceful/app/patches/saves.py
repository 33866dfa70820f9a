"""The layer "safe saves". Not tied to a run: users save after ``fit``, and AsyncCheckpointIO saves on a thread."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.settings import SettingError, is_enabled
from ...lightning.internals import async_io, seams
from ...storage.sharded import replacing_directory
from ...storage.streaming import save_checkpoint
from ..patch import Patch

if TYPE_CHECKING:
    from pytorch_lightning.plugins.io import AsyncCheckpointIO
    from pytorch_lightning.strategies import Strategy

# With these, DeepSpeed may go on writing after the save has returned.
_BACKGROUND_WRITERS = ("checkpoint", "nebula", "datastates")


def _is_on() -> bool:
    with suppress(SettingError):
        return is_enabled()
    return True


def _save_file(stock: Callable[..., None]) -> Callable[..., None]:
    def save(checkpoint: Mapping[str, object], filepath: object) -> None:
        (save_checkpoint if _is_on() else stock)(checkpoint, filepath)

    return save


def _save_directory(stock: Callable[..., None]) -> Callable[..., None]:
    def save(self: "Strategy", checkpoint: object, filepath: str | Path, *args: object, **kwargs: object) -> None:
        config = getattr(self, "config", None)
        is_in_background = isinstance(config, Mapping) and any(map(config.get, _BACKGROUND_WRITERS))
        # These strategies refuse storage options before they touch the old checkpoint.
        has_options = any(option is not None for option in (*args, *kwargs.values()))
        if not (_is_on() and self.is_global_zero) or is_in_background or has_options:
            return stock(self, checkpoint, filepath, *args, **kwargs)
        # Each of these strategies sends rank 0's path to the others.
        with replacing_directory(Path(filepath)) as path:
            return stock(self, checkpoint, filepath if path == Path(filepath) else str(path), *args, **kwargs)

    return save


def _remove_in_order(stock: Callable[..., None]) -> Callable[..., None]:
    def remove(self: "AsyncCheckpointIO", *args: object, **kwargs: object) -> None:
        if _is_on():
            async_io.remove_after_writes(self, partial(stock, self, *args, **kwargs))
        else:
            stock(self, *args, **kwargs)

    return remove


PATCHES = (
    Patch(seams.WRITE_FILE, _save_file),
    Patch(async_io.ASYNC_SAVE),
    Patch(async_io.ASYNC_REMOVE, _remove_in_order),
    *(Patch(seam, _save_directory) for seam in seams.WRITE_DIRECTORY),
)
