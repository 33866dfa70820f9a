"""Which of a run's own files, and which of the states in its folder, a new checkpoint makes needless."""

import os
from collections import deque
from collections.abc import Iterable

from .header import Header, is_ordinary
from .locations import canonical, is_requeue_file


class Retention:
    def __init__(
        self, own_files: Iterable[str] = (), named_files: Iterable[str] = (), source: Header | None = None
    ) -> None:
        self.own_files, self.named_files = list(own_files), list(dict.fromkeys(map(canonical, named_files)))
        self._not_finite: set[str] = set()
        # The one before the newest serves if the newest is not yet on disk, or is damaged.
        self._regular: deque[int] = deque(maxlen=3)
        self._finite: int | None = None
        self._of_hook: int | None = None
        if source is not None:
            self.add_state(source)

    def is_named(self, path: str) -> bool:
        return canonical(path) in self.named_files

    def add_state(self, header: Header) -> None:
        if header["occasion"] == "hook":
            self._of_hook = header["serial"]
        else:
            self._regular.append(header["serial"])
            if header["is_finite"] and not (header["is_late"] or header["is_mid_step"]):
                self._finite = header["serial"]

    @property
    def needed_states(self) -> list[int]:
        return [serial for serial in (*self._regular, self._finite, self._of_hook) if serial is not None]

    def add_file(self, path: str, header: Header, furthest: str | None) -> list[str]:
        """Returns the files that this whole checkpoint replaces. Requeue files stay, as in stock."""
        replaced = [each for each in self.own_files if each not in (path, furthest) and self._is_replaced(each, header)]
        self.own_files = [each for each in self.own_files if each not in replaced]
        if not is_ordinary(header) and path not in self.own_files:
            self.own_files.append(path)
            if not header["is_finite"]:
                self._not_finite.add(path)
        return replaced

    def _is_replaced(self, path: str, by: Header) -> bool:
        if is_requeue_file(path) or self.is_named(path):
            return False
        if is_ordinary(by) and (by["occasion"] == "hook" or by["is_late"] or by["is_mid_step"]):
            return False
        return by["is_finite"] or (path in self._not_finite and not is_ordinary(by))

    def finish(self) -> list[str]:
        """Returns the autosaves, which were only there for a crash."""
        autosaves = [path for path in self.own_files if _is_autosave(path) and not self.is_named(path)]
        self.own_files = [path for path in self.own_files if path not in autosaves]
        return autosaves


def _is_autosave(path: str) -> bool:
    return os.path.basename(path).startswith("autosave")
