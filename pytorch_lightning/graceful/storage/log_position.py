"""How far a run's logs have come, and which parts of them are the run's own. All of it is plain JSON."""

from collections.abc import Iterable
from typing import TypedDict


class LogPosition(TypedDict, total=False):
    """Where one log stood when a checkpoint was saved."""

    kind: str
    version: int | str
    """The logger's version, or the service's id of the run."""
    columns: list[str]
    """CSV: the header. Then the file's size, a checksum of its end, and the rows that were still in memory."""
    size: int
    checksum: int
    unflushed: list[dict[str, str]]
    files: dict[str, int]
    """TensorBoard: each event file's size."""
    open_file: str
    """TensorBoard: the event file that the run was writing."""


class Authorship(TypedDict, total=False):
    """Tells what the run's fit calls wrote into one log from what others wrote there."""

    kind: str
    version: int | str
    foreign_rows: list[list[int]]
    """CSV: the start and the end of each range of rows that others wrote."""
    end_row: int
    """CSV: the number of rows when the last fit call ended. Missing during a call, and after a kill."""
    own_files: list[str]
    """TensorBoard: the event files of the fit calls that are over."""
    open_file: str
    """TensorBoard: the event file of a fit call that is going on, or was killed."""


class LogHistory(TypedDict, total=False):
    """Kept in the run's record. It starts as ``{}``."""

    logs: list[Authorship]


_SERVICES = ("MlflowLog", "WandbLog")


def public_positions(positions: Iterable[LogPosition]) -> list[LogPosition]:
    """What a checkpoint may hold that its user might publish: no host name, no row and no name that the user chose."""
    public = []
    for position in positions:
        reduced = LogPosition(kind=position["kind"])
        if "version" in position and (isinstance(position["version"], int) or position["kind"] in _SERVICES):
            reduced["version"] = position["version"]
        public.append(reduced)
    return public
