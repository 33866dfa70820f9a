"""Makes the native writers of torch and safetensors tell ``watching`` of the files that they write."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module

from ..base.log import swallowing
from ..base.torch_internals.file_writers import TORCH_WRITERS, NativeWriter
from .watching import Change, notify


@cache
def report_native_writes() -> None:
    """The wrappers stay, and do nothing while nothing is watched."""
    writers = list(TORCH_WRITERS)
    with swallowing("import safetensors"):
        import_module("safetensors")
        # A module that is imported later takes the wrapper from the package.
        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            if name in sys.modules:
                writers.append(NativeWriter(sys.modules[name], "serialize_file", 1, "filename"))
    for writer in writers:
        with swallowing(f"watch {writer.name}"):
            setattr(writer.owner, writer.name, _reporting(getattr(writer.owner, writer.name), writer))


def _reporting(write: Callable[..., object], writer: NativeWriter) -> Callable[..., object]:
    @wraps(write)
    def reporting(*args: object, **kwargs: object) -> object:
        notify(args[writer.position] if writer.position < len(args) else kwargs.get(writer.keyword), Change.OVERWRITE)
        return write(*args, **kwargs)

    return reporting
