"""Saves now and then between two steps. A failure costs one warning, and never the run."""

from ...base.console import warn
from ...base.log import note_swallowed
from .autosave import Schedule
from .writer import CheckpointWriter


class Autosaves:
    def __init__(self, writer: CheckpointWriter, schedule: Schedule) -> None:
        self._writer, self._schedule = writer, schedule
        self._has_warned = False

    def save_if_due(self) -> None:
        self._schedule.save_if_due(self._save)

    def _save(self) -> None:
        try:
            self._writer.write("autosave", is_ending=False)
        except Exception as error:
            note_swallowed(error, "autosave")
            if not self._has_warned and self._writer.run.trainer.is_global_zero:
                warn(f"An autosave failed ({type(error).__name__}: {error}). Training goes on.")
            self._has_warned = True
        self._writer.run.note_progress()
