"""Saves now and then between two steps. A failure costs one warning, and never the run.

Training waits only while the tensors are copied. A thread then writes the file, enters it in the run's record and
removes the older one. Every other save, and the end of the fit loop, first call ``wait_for_background_work``.
"""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from fsspec.core import url_to_fs

from ...base.console import warn
from ...base.log import note_swallowed, swallowing
from ...base.torch_internals.archives import Archive
from ...storage.background import BackgroundWork, wait_for_background_work
from ...storage.host_buffer import HostBuffer
from ...storage.streaming import save_archive
from .autosave import Schedule
from .writer import CheckpointWriter, PreparedSave

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.plugins.io import AsyncCheckpointIO

# A smaller checkpoint is written in a few milliseconds, and is better on disk at once.
_SMALLEST_BACKGROUND_BYTES = 2**23
_RESERVING_SECONDS = 10.0


class Autosaves:
    def __init__(self, writer: CheckpointWriter, schedule: Schedule) -> None:
        self._writer, self._schedule, self._trainer = writer, schedule, writer.run.trainer
        self._buffer = HostBuffer()
        self._write: BackgroundWork | None = None
        self._has_reserved = self._has_warned = False

    def save_if_due(self) -> None:
        if self._write is not None and self._write.is_over:
            self._write.wait()
            self._schedule.add_pause(self._write.waited_seconds)
            self._write = None
        if not self._has_reserved and self._schedule.seconds_left < _RESERVING_SECONDS:
            self._has_reserved = True
            with swallowing("reserve the autosave's buffer"):
                if self._suits_background() and self._trainer.strategy.root_device.type != "cuda":
                    # The first write to a page takes several times as long as a later one.
                    BackgroundWork(partial(self._buffer.reserve, _tensor_bytes(self._trainer)))
        self._schedule.save_if_due(self._save, is_writing=self._write is not None)

    def _save(self) -> None:
        writer = self._writer
        try:
            with ExitStack() as reservation:
                save = writer.prepare("autosave", reservation, is_ending=False)
                writer.run.peers.together(partial(self._start_or_write, save))
            if self._write is None:
                writer.commit(save)
        except Exception as error:
            note_swallowed(error, "autosave")
            self._report(error)
        writer.run.note_progress()

    def _start_or_write(self, save: PreparedSave) -> None:
        with swallowing("copy the autosave, to write it in the background"):
            if self._suits_background():
                wait_for_background_work()
                self._buffer.clear()
                archive = Archive(save.checkpoint, self._buffer.copy)
                # Without the checkpoint, whose tensors may be copies on the device.
                self._write = BackgroundWork(partial(self._write_archive, archive, replace(save, checkpoint={})))
        if self._write is None:
            self._writer.files.write(save.checkpoint, save.path)

    def _write_archive(self, archive: Archive, save: PreparedSave) -> None:
        try:
            fs, path = url_to_fs(save.path)
            fs.makedirs(os.path.dirname(path), exist_ok=True)
            save_archive(archive, save.path)
            self._writer.commit(save)
        except Exception as error:
            note_swallowed(error, "autosave")
            self._report(error)

    def _suits_background(self) -> bool:
        """Whether the checkpoint is large, and is one file that Lightning would write with ``torch.save``."""
        pl, strategy = self._writer.run.host.pl, self._trainer.strategy
        plugin = strategy.checkpoint_io
        if type(plugin) is pl.plugins.AsyncCheckpointIO:
            plugin = cast("AsyncCheckpointIO", plugin).checkpoint_io or plugin
        return (
            self._trainer.is_global_zero
            and getattr(strategy.save_checkpoint, "__func__", None) is pl.strategies.Strategy.save_checkpoint
            and getattr(plugin.save_checkpoint, "__func__", None) is pl.plugins.TorchCheckpointIO.save_checkpoint
            and _tensor_bytes(self._trainer) >= _SMALLEST_BACKGROUND_BYTES
        )

    def _report(self, error: Exception) -> None:
        if not self._has_warned and self._trainer.is_global_zero:
            warn(f"An autosave failed ({type(error).__name__}: {error}). Training goes on.")
        self._has_warned = True


def _tensor_bytes(trainer: "Trainer") -> int:
    """The size of the weights and of the optimizers' states, found without running any of the user's hooks."""
    values: list[object] = [*trainer.lightning_module.parameters(), *trainer.lightning_module.buffers()]
    for optimizer in trainer.optimizers:
        for state in optimizer.state.values():
            values += state.values() if isinstance(state, dict) else [state]
    tensors = (value for value in values if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
