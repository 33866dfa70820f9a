"""What a ``fit`` that starts anew says of an unfinished run that the user may have meant."""

from . import identity as identities
from .catalog import SavedRun
from .locations import exists
from .matching import Match, Query, Request
from .records import StateDirectory


def advice(query: Query, runs: list[SavedRun], state: StateDirectory) -> str | None:
    """``runs`` has the latest first. What came before a finished run of this very fit is history."""
    for run in runs:
        if run.is_finished is not False:
            if identities.is_same_fit(run.identity, query.identity):
                return None
        elif line := _line(query, run, state):
            return line
    return None


def _line(query: Query, run: SavedRun, state: StateDirectory) -> str | None:
    recorded = run.record.furthest if run.record else None
    path = run.furthest.path if run.furthest else recorded
    why_not = _why_not(query, run)
    if path is None or why_not is None or not exists(path):
        return None
    if run.record is not None and state.folder(run.id).is_alive(run.record, may_wait=False):
        return None
    if run.identity["turn"]:  # by its id, it would go to the turn that has its number now
        return f"{why_not} To continue it, pass ckpt_path={path!r} to its fit, and give each fit a run_id."
    how = f"put PL_GRACEFUL_RESUME={run.id} in front of the command"
    if query.request is Request.NOTHING:
        return f"{why_not} To continue this script's unfinished run, {how}, or pass ckpt_path={path!r}"
    return f"{why_not} To continue it from {path}, {how}."


def _why_not(query: Query, run: SavedRun) -> str | None:
    """None for a run that is clearly another script's, or another fit's."""
    theirs, ours, match = run.identity, query.identity, query.match(run)
    if query.request is Request.NOTHING:
        return "Starting anew." if match is Match.SAME else None
    if match is Match.SAME:
        return "Starting anew: this script's unfinished run has another directory or logger version."
    found = identities.differences(theirs, ours)
    if identities.has_other_seed(theirs, ours):
        found.append("the seed")
    if identities.has_other_data(theirs, ours):
        found.append("the data")
    if match is Match.IN_DOUBT and not found:
        return "Starting anew: only its position tells this script's unfinished run from its other fits."
    is_for_a_later_fit = identities.has_same_command(theirs, ours) and theirs["ordinal"] > ours["ordinal"]
    is_near = 1 <= len(found) <= 2 and not {"the script", "the array task"}.intersection(found)
    if is_near and not is_for_a_later_fit and query.directories_of(run):
        return f"Starting anew: an unfinished run differs in {' and '.join(found)}."
    return None
