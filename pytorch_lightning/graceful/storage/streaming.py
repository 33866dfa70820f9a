"""Streams a checkpoint into a whole file, without a copy of it in memory."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, cast

import torch

from ..base.torch_internals.archives import Archive
from .files import fill_whole
from .local_files import Sink

_PIECE_BYTES = 2**23


def save_checkpoint(checkpoint: Mapping[str, object], filepath: object) -> None:
    fill_whole(filepath, partial(_stream, partial(torch.save, checkpoint)))


def save_archive(archive: Archive, filepath: object) -> None:
    fill_whole(filepath, partial(_stream, archive.write))


def _stream(save: Callable[[IO[bytes]], object], file: Sink) -> None:
    outlet, handled = _Outlet(file), sys.exc_info()[1]
    try:
        save(cast("IO[bytes]", outlet))
    except RuntimeError as error:
        # After a failed or interrupted write, torch tries to finish the archive, and raises about that.
        cause = error.__context__
        if cause is not None and cause is not handled and not isinstance(cause, RuntimeError):
            raise cause from None
        raise
    finally:
        outlet.file = None


class _Outlet:
    """Passes writes on until it is cut off.

    An interrupted torch writer finishes its archive when it is collected, and aborts the process if that fails.
    """

    def __init__(self, file: Sink) -> None:
        self.file: Sink | None = file

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        # In pieces: a remote file copies what it gets, and a signal's handler waits for the end of a write.
        for start in range(0, len(view), _PIECE_BYTES):
            if self.file is not None:
                self.file.write(view[start : start + _PIECE_BYTES])
        return len(view)

    def flush(self) -> None:
        pass
