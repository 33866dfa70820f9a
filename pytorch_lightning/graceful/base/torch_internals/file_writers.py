"""Where torch hands a path to native code, which then writes the file without Python's knowledge."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class NativeWriter:
    """The function ``name`` of ``owner``, which takes the path at ``position`` or as ``keyword``."""

    owner: object
    name: str
    position: int
    keyword: str


TORCH_WRITERS = (
    NativeWriter(torch.serialization, "_open_zipfile_writer", 0, "name_or_buffer"),
    NativeWriter(torch.jit.ScriptModule, "save", 1, "f"),
    NativeWriter(torch.jit._script.RecursiveScriptModule, "save", 1, "f"),
)
