"""Which finished runs keep their record."""

from . import identity as identities
from .locations import OUR_NAME, exists, names_in
from .records import RunRecord, StateDirectory

MOST_KEPT = 100


def must_stay(record: RunRecord, others: list[RunRecord]) -> bool:
    """Whether only the record keeps a stop checkpoint, or an older attempt, from passing for the run to continue."""
    if any(map(exists, record.own_files)) or _overshadows_an_attempt(record, others):
        return True
    claimed = {path for other in others for path in other.own_files}
    directory = record.directories[0]
    return any(f"{directory}/{name}" not in claimed for name in filter(OUR_NAME.fullmatch, names_in(directory)))


def _overshadows_an_attempt(record: RunRecord, others: list[RunRecord]) -> bool:
    return any(
        other.directories[0] == record.directories[0] or identities.is_same_fit(other.identity, record.identity)
        for other in others
        if other.state != "finished" and other.id != record.id and other.furthest and exists(other.furthest)
    )


def prune(state: StateDirectory, records: list[RunRecord]) -> None:
    """``records`` has the latest first."""
    finished = [record for record in records if record.state == "finished"]
    for record in finished[MOST_KEPT:]:
        if not must_stay(record, records):
            state.folder(record.id).remove()
