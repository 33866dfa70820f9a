"""Opens the checkpoints that a call may go on from, and as few others as it can."""

import os
from dataclasses import replace

from .catalog import Catalog, CheckpointDirectory, SavedRun
from .locations import canonical
from .matching import Query, Request
from .records import RunRecord


def search(catalog: Catalog, query: Query) -> None:
    recorded = [SavedRun({}, record) for record in catalog.records.values()]
    meant = [run for run in recorded if query.may_mean(run)]
    if query.wants_a_run or query.job is not None:
        foreign = {path for run in recorded if run.record and run not in meant for path in run.record.own_files}
        for path in query.requeue_directory.checkpoints:
            if canonical(path) not in foreign:
                catalog.open(path, query.requeue_directory)
    is_back = query.job is not None and (query.job["restarts"] > 0 or any(map(query.has_come_back_to, catalog.runs())))
    if not (query.wants_a_run or is_back):
        return
    owned = {place for run in recorded if run.record for place in run.record.directories}
    for run in meant:
        for directory in [] if run.is_finished else query.directories_of(run):
            catalog.open_all(directory)
    unowned = [directory for directory in query.directories if not directory.is_named and directory.place not in owned]
    for directory in query.directories:
        if directory.is_named:
            catalog.open_all(directory)
    for directory in unowned:
        if directory.shows_unfinished_run:
            catalog.open_all(directory)
    has_lost_files = any(not (run.is_finished or query.directories_of(run)) for run in meant)
    if has_lost_files or (not meant and (query.request is Request.AUTO_RESUME or is_back)):
        _find_by_ordinary_files(catalog, query, unowned)


def _find_by_ordinary_files(catalog: Catalog, query: Query, directories: list[CheckpointDirectory]) -> None:
    """For a run whose record is lost, or whose directory has moved. One file tells whose a logger's version is."""
    for directory in reversed(directories):
        files = filter(None, (catalog.open(path, directory) for path in directory.checkpoints))
        file = next((file for file in files if file.header is not None), None)
        if file is not None and file.header is not None and query.may_mean(SavedRun({file: file.header}, None)):
            return catalog.open_all(directory)
    return None


def open_recorded(catalog: Catalog, query: Query, record: RunRecord) -> None:
    """Opens a run's files where it has left them, which need not be where this call would look."""
    for place in record.directories:
        for like in query.directories[-1:] + [each for each in query.directories if each.is_named]:
            catalog.open_all(replace(like, path=place, is_named=False))
    for path in filter(None, [record.furthest, *record.own_files]):
        catalog.open(path, replace(query.requeue_directory, path=os.path.dirname(path)))
