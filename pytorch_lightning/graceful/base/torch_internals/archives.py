"""Splits ``torch.save`` in two: taking what the file will hold, and writing it, which can then be done on a thread."""

import inspect
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO

import torch
from torch import serialization

CopyStorage = Callable[[torch.UntypedStorage], torch.UntypedStorage]
_LOCATION = 3  # in the tuple by which torch's pickle refers to a storage


class Archive:
    """What ``torch.save`` would write of ``value`` now. Its tensors' bytes are wherever ``copy`` has put them."""

    def __init__(self, value: object, copy: CopyStorage) -> None:
        self._records: list[tuple[object, ...]] = []
        copies = _Copies(copy)
        # Older versions take the last argument from `torch.save` alone.
        has_flag = "_disable_byteorder_record" in inspect.signature(serialization._save).parameters
        options = {"_disable_byteorder_record": False} if has_flag else {}
        module = SimpleNamespace(Pickler=_pickler_class(copies))
        serialization._save(value, self, module, serialization.DEFAULT_PROTOCOL, **options)
        # Older versions record a storage as its address.
        self._storages = copies.release()

    def write_record(self, *record: object) -> None:
        """Called by torch, which takes this object for its file."""
        self._records.append(record)

    def write(self, file: IO[bytes]) -> None:
        with serialization._open_zipfile_writer(file) as archive:
            for record in self._records:
                archive.write_record(*record)


class _Copies:
    """Copies each storage once, so that tensors that share one still do."""

    def __init__(self, copy: CopyStorage) -> None:
        self._copy = copy
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._originals: list[torch.UntypedStorage] = []  # or a temporary one's address could come up again

    def of(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage._cdata not in self._copies:
            self._copies[storage._cdata] = self._copy(storage)
            self._originals.append(storage)
        return self._copies[storage._cdata]

    def release(self) -> list[torch.UntypedStorage]:
        """Hands the copies over, and keeps nothing alive."""
        copies, self._copies, self._originals = list(self._copies.values()), {}, []
        self._copy = torch.UntypedStorage.clone
        return copies


def _pickler_class(copies: _Copies) -> type:
    class Pickler:
        """torch gives it a ``persistent_id``, which collects the storages. That gets to see the copies only."""

        persistent_id: Callable[[object], tuple[object, ...] | None]

        def __init__(self, file: IO[bytes], protocol: int) -> None:
            self._file, self._protocol = file, protocol

        def dump(self, value: object) -> None:
            _CopyingPickler(self._file, self._protocol, copies, self.persistent_id).dump(value)

    return Pickler


class _CopyingPickler(pickle.Pickler):
    def __init__(
        self, file: IO[bytes], protocol: int, copies: _Copies, refer: Callable[[object], tuple[object, ...] | None]
    ) -> None:
        super().__init__(file, protocol)
        self._copies, self._refer = copies, refer

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        if isinstance(value, torch.TypedStorage):
            storage = value._untyped_storage
            copy = self._copies.of(storage)
            reference = self._refer(torch.TypedStorage(wrap_storage=copy, dtype=value.dtype, _internal=True))
        elif isinstance(value, torch.UntypedStorage):
            storage = value
            reference = self._refer(self._copies.of(storage))
        else:
            return None
        return reference and (*reference[:_LOCATION], serialization.location_tag(storage), *reference[_LOCATION + 1 :])
