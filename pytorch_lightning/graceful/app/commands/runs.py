"""Lists the runs that have a record. It imports no torch and opens no checkpoint."""

import json
import time
from collections import defaultdict
from typing import TypedDict

from ...storage import identity as identities
from ...storage.records import RunRecord, StateDirectory
from .text import complain, print_table, printable, short_path

_UNITS = {"d": 86400, "h": 3600, "min": 60}
# Runs are grouped by these first, or a sweep would take a comparison of each run with each other.
_TELLING_FIELDS = ("arguments", "run_id", "array_task", "hyperparameters", "seed", "data")


class Row(TypedDict):
    id: str
    state: str
    reason: str | None
    step: int
    age: int
    """In seconds since its record was last written."""
    script: str
    directory: str
    checkpoint: str | None
    hides: str | None
    """An older, unfinished run of the same fit that has got further. The same command would not go on with that."""


def list_runs(state: StateDirectory, *, as_json: bool) -> int:
    records = state.records(on_damage=complain)
    hidden = _hidden_runs(records)
    rows = [_row(state, record, hidden.get(record.id)) for record in records]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table([("ID", "STATE", "STEP", "AGE", "SCRIPT", "DIRECTORY", ""), *map(_cells, rows)])
    else:
        print(printable(f"No runs in {state.path}"))
    return 0


def _row(state: StateDirectory, record: RunRecord, hides: RunRecord | None) -> Row:
    has_crashed = record.state == "running" and not state.folder(record.id).is_alive(record, may_wait=False)
    return Row(
        id=record.id,
        state="crashed" if has_crashed else record.state,
        reason=record.reason,
        step=record.step,
        age=max(0, round(time.time() - record.updated_at)),
        script=record.script,
        directory=record.directories[0],
        checkpoint=record.furthest,
        hides=hides.id if hides else None,
    )


def _hidden_runs(records: list[RunRecord]) -> dict[str, RunRecord]:
    """By the id of the latest run of each fit. ``records`` has the latest first."""
    latest: dict[str, list[RunRecord]] = defaultdict(list)
    hidden: dict[str, RunRecord] = {}
    for record in records:
        identity = record.identity
        alike = latest[repr([identity.get(field) for field in _TELLING_FIELDS])]
        first = next((other for other in alike if identities.is_same_fit(other.identity, identity)), None)
        if first is None:
            alike.append(record)
        elif record.state != "finished" and record.step > hidden.get(first.id, first).step:
            hidden[first.id] = record
    return hidden


def _cells(row: Row) -> tuple[str, ...]:
    state = f"{row['state']} ({row['reason']})" if row["reason"] else row["state"]
    age = next(
        (f"{row['age'] // size} {unit}" for unit, size in _UNITS.items() if row["age"] >= size), f"{row['age']} s"
    )
    flag = f"hides {row['hides']}, which got further" if row["hides"] else ""
    return row["id"], state, str(row["step"]), age, row["script"], short_path(row["directory"]), flag
