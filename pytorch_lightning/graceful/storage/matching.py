"""What a Trainer call asks for, and whether a saved run is what it means."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from . import identity as identities
from .catalog import CheckpointDirectory, SavedRun
from .header import Identity, Job
from .locations import canonical


class Request(Enum):
    NOTHING = auto()
    LAST = auto()
    AUTO_RESUME = auto()
    AFRESH = auto()
    """``resume="new"``, which overrides the two before it."""


class Match(Enum):
    SAME = auto()
    IN_DOUBT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Query:
    request: Request
    identity: Identity
    names: list[str]
    directories: list[CheckpointDirectory]
    """Oldest first."""
    requeue_directory: CheckpointDirectory
    job: Job | None = None
    path: str | None = None
    """The file that ``ckpt_path`` names."""
    run_prefix: str | None = None
    is_under_hydra: bool = False
    is_fit: bool = True

    @cached_property
    def _by_place(self) -> dict[str, CheckpointDirectory]:
        return {directory.place: directory for directory in self.directories}

    def directories_of(self, run: SavedRun) -> list[CheckpointDirectory]:
        """Those of this call in which the run has saved."""
        places = [file.directory.place for file in run.headers]
        if run.record is not None:
            places += run.record.directories
        return [self._by_place[place] for place in map(_comparable, places) if place in self._by_place]

    def match(self, run: SavedRun) -> Match:
        theirs, ours = run.identity, self.identity
        if not self._has_our_names(run) or identities.is_named_apart(theirs, ours):
            return Match.OTHER
        if theirs["attempt"] == ours["attempt"] and not (self.is_fit and run.is_finished):
            return Match.SAME
        # Where a script has one fit for a directory or a `run_id` that it names, the name vouches for the rest.
        are_first = not (theirs["sharers"] or ours["sharers"])
        is_in_named_directory = self.request is Request.LAST and any(each.is_named for each in self.directories_of(run))
        is_vouched_for = are_first and (is_in_named_directory or ours["run_id"] is not None)
        if identities.differences(theirs, ours):
            has_same_model = theirs["model"] == ours["model"] and not identities.other_hyperparameters(theirs, ours)
            if not (is_in_named_directory and (are_first or has_same_model)):
                return Match.OTHER
        if identities.has_other_seed(theirs, ours) and not (are_first and self.request is Request.LAST):
            return Match.OTHER
        if identities.has_other_data(theirs, ours) and not is_vouched_for:
            return Match.IN_DOUBT
        return Match.SAME if identities.is_told_from_twins(theirs, ours) else Match.IN_DOUBT

    def _has_our_names(self, run: SavedRun) -> bool:
        return not set(run.header["names"]).isdisjoint(self.names)

    def is_restart_of(self, run: SavedRun) -> bool:
        """Whether the scheduler has started that run's job again, which proves that its earlier life is over."""
        theirs, ours = run.header["job"], self.job
        return bool(ours and theirs and ours["name"] == theirs["name"] and ours["restarts"] > theirs["restarts"])

    def has_come_back_to(self, run: SavedRun) -> bool:
        """Whether this is that run's ``fit`` in that run's job, after a requeue."""
        their_job, our_job, theirs, ours = run.header["job"], self.job, run.identity, self.identity
        if our_job is None or their_job is None or our_job["name"] != their_job["name"]:
            return False
        if not (run.has_requeued or self.is_restart_of(run)):
            return False
        are_first = not (theirs["ordinal"] or ours["ordinal"])
        if not are_first and (identities.has_other_data(theirs, ours) or identities.has_other_seed(theirs, ours)):
            return False
        if self._has_our_names(run) and not identities.differences(theirs, ours):
            # Lightning would give the requeue file to a loop's first turn. The turn that wrote it is the better guess.
            return identities.is_told_from_twins(theirs, ours) or (run.has_requeued and theirs["turn"] == ours["turn"])
        # A batch script may put the date into the arguments. Lightning takes the job's requeue file regardless.
        is_same_position = (theirs["ordinal"], theirs["model"]) == (ours["ordinal"], ours["model"])
        return run.has_requeued and is_same_position and our_job["step"] == their_job["step"]

    def is_requeued_by_another_job(self, run: SavedRun) -> bool:
        job, is_waiting = run.header["job"], run.header["occasion"] == "requeue"
        return is_waiting and self.job is not None and job is not None and job["name"] != self.job["name"]

    def may_mean(self, run: SavedRun) -> bool:
        return self.has_come_back_to(run) or (self.wants_a_run and self.match(run) is Match.SAME)

    @property
    def wants_a_run(self) -> bool:
        return self.request in (Request.LAST, Request.AUTO_RESUME)


def _comparable(place: str) -> str:
    """Records and listings have resolved local paths already."""
    return canonical(place) if "://" in place else place
