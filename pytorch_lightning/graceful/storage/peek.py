"""Reads a checkpoint's plain values, without loading its tensors or running any code that it names."""

import pickle
import posixpath
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from ..base.log import note_swallowed

_ZIP_MAGIC = b"PK\x03\x04"
# Remote stores read ahead by tens of megabytes otherwise.
_READ_AHEAD = 2**18


class Damaged(Exception):
    """The checkpoint is not whole. The message says what is wrong, without the path."""


class UnknownFormat(Damaged):
    """Not what ``torch.save`` or a sharded strategy writes. A custom ``CheckpointIO`` may still be able to load it."""


class Opaque:
    """Stands for a tensor or any other object, and accepts all that a pickle can do to one."""

    state: object = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Opaque":
        return Opaque()

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin1")
        if module in ("builtins", "__builtin__"):
            return {"set": set, "frozenset": frozenset}.get(name, Opaque)
        return Opaque

    def persistent_load(self, pid: object) -> Opaque:
        return Opaque()


def peek(path: object) -> dict[str, object]:
    """Reads a file, a sharded directory or a URL. If it is missing or out of reach, that is an ``OSError``."""
    fs, name = url_to_fs(str(path))
    fs.invalidate_cache(name)
    if not fs.isdir(name):
        return _values_in(fs, name)
    try:
        return _deepspeed_values(fs, name) if fs.isdir(f"{name}/checkpoint") else _sharded_values(fs, name)
    except FileNotFoundError as error:
        raise Damaged(f"it has no {posixpath.basename(str(error.filename or error))}") from error


def _sharded_values(fs: AbstractFileSystem, directory: str) -> dict[str, object]:
    """Reads ``torch.distributed.checkpoint``'s layout, in which rank 0 writes the index after all the shards."""
    with fs.open(f"{directory}/.metadata", "rb") as file, _as_damage("its .metadata cannot be read"):
        ends: dict[str, int] = {}
        for piece in _PlainUnpickler(file).load().state["storage_data"].values():
            shard, end = piece.state["relative_path"], piece.state["offset"] + piece.state["length"]
            ends[shard] = max(end, ends.get(shard, 0))
    for shard, end in ends.items():
        if fs.size(f"{directory}/{shard}") < end:
            raise Damaged(f"its {shard} is cut short")
    return _values_in(fs, f"{directory}/meta.pt", "its meta.pt")


def _deepspeed_values(fs: AbstractFileSystem, directory: str) -> dict[str, object]:
    if not fs.size(f"{directory}/latest"):  # written last, by rank 0
        raise Damaged("its latest is cut short")
    parts = {posixpath.basename(path): path for path in fs.find(f"{directory}/checkpoint", maxdepth=1)}
    for name, path in parts.items():
        if name.endswith("_states.pt"):
            with _archive(fs, path, f"its {name}"):
                pass
    models = sorted(name for name in parts if name.endswith("mp_rank_00_model_states.pt"))
    if not models:
        raise Damaged("it has no model states")
    values = _values_in(fs, parts[models[0]], f"its {models[0]}")
    ranks = values.get("dp_world_size")
    # Only ZeRO records the shapes. Each rank then writes optimizer states, and in stage 3 model states too.
    if values.get("param_shapes") is not None and isinstance(ranks, int):
        optimizers = [name for name in parts if "zero_pp_rank_" in name and name.endswith("_00_optim_states.pt")]
        if len(optimizers) < ranks or (models[0].startswith("zero_pp_rank_") and len(models) < ranks):
            raise Damaged(f"not all of its {ranks} ranks have written")
    return values


def _values_in(fs: AbstractFileSystem, path: str, subject: str = "it") -> dict[str, object]:
    with _archive(fs, path, subject) as archive, _as_damage(f"{subject} cannot be read"):
        entry = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
        if entry is None:
            raise UnknownFormat(f"{subject} was not written by torch.save")
        if entry.CRC == 0:  # torch.serialization.set_crc32_options(False)
            del entry.CRC
        with archive.open(entry) as pickled:
            values = _PlainUnpickler(pickled, encoding="utf-8").load()
            pickled.read()  # the checksum is compared at the end
    if not isinstance(values, dict):
        raise UnknownFormat(f"{subject} holds no dictionary")
    return values


@contextmanager
def _archive(fs: AbstractFileSystem, path: str, subject: str) -> Iterator[zipfile.ZipFile]:
    """Opens a zip file. It ends with its table of contents, so one that opens was written to the end."""
    file: IO[bytes]
    with fs.open(path, "rb", block_size=_READ_AHEAD) as file:
        start = file.read(len(_ZIP_MAGIC))
        # After a power cut, a file can be there with nothing but zeros in it.
        if not _ZIP_MAGIC.startswith(start) and any(start):
            raise UnknownFormat(f"{subject} was not written by torch.save")
        with _as_damage(f"{subject} is cut short"):
            archive = zipfile.ZipFile(file)
        with archive:
            yield archive


@contextmanager
def _as_damage(what: str) -> Iterator[None]:
    try:
        yield
    except (Damaged, OSError):  # a store that is out of reach says nothing about the file
        raise
    except Exception as error:
        note_swallowed(error, "read a checkpoint's values")
        raise Damaged(what) from error
