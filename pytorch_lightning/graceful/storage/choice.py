"""Decides whether a call is new, a continuation or a branch, and from which file."""

import os
from dataclasses import replace

from ..base.log import debug
from ..base.settings import SettingError
from . import identity as identities
from .advice import advice
from .catalog import Catalog, SavedRun, progress
from .header import is_ordinary
from .locations import OUR_NAME, canonical, exists, is_requeue_file
from .matching import Match, Query, Request
from .plan import CannotResume, FitKind, ResumePlan
from .records import StateDirectory
from .search import open_recorded, search


class Chooser:
    """Makes one plan."""

    def __init__(self, query: Query, state: StateDirectory) -> None:
        self._query, self._state, self._catalog = query, state, Catalog(state.records())
        self._messages: list[str] = []
        self._warnings: list[str] = []

    def plan(self) -> ResumePlan:
        query = self._query
        plan = self._by_id(query.run_prefix) if query.run_prefix else None
        plan = plan or (self._by_path(query.path) if query.path else self._by_identity())
        debug(f"Asked for {query.request.name}, and chose {plan.kind.name} from {plan.path}.")
        return replace(plan, messages=self._messages, warnings=self._warnings)

    def _is_alive(self, run: SavedRun) -> bool:
        if run.record is None or self._query.is_restart_of(run):
            return False
        return self._state.folder(run.id).is_alive(run.record, may_wait=True)

    def _reopened(self, run: SavedRun) -> SavedRun:
        if run.record is not None:
            open_recorded(self._catalog, self._query, run.record)
        return next(each for each in self._catalog.runs() if each.id == run.id)

    # resume=ID

    def _by_id(self, prefix: str) -> ResumePlan | None:
        """None if the id is meant for another of the script's fits."""
        query, catalog = self._query, self._catalog
        if not any(run.startswith(prefix) for run in catalog.records):
            for directory in (query.requeue_directory, *query.directories):
                catalog.open_all(directory)
        runs = [run for run in catalog.runs() if run.id.startswith(prefix)]
        unfinished = [run for run in runs if not run.is_finished]
        if not unfinished and query.identity["ordinal"]:  # an earlier fit has taken it to its end
            return None
        if len(unfinished) != 1:
            found = "several runs' ids start so" if unfinished else "that run has finished" if runs else "there is none"
            raise SettingError(
                f"lightning-graceful: resume is {prefix!r}, but {found}. "
                f"`python -m lightning_graceful runs` lists the runs in {self._state.path}."
            )
        (run,) = unfinished
        is_recognised = bool(query.directories_of(run)) and query.match(run) is Match.SAME
        if run.identity["ordinal"] != query.identity["ordinal"] and not is_recognised:
            self._messages.append(
                f"The run {run.id} was fit {run.identity['ordinal'] + 1} of its script, so not this one."
            )
            return self._finished_before()
        if self._is_alive(run):
            raise SettingError(f"lightning-graceful: resume is {prefix!r}, but that run is still alive.")
        if (run := self._reopened(run)).furthest is None:
            raise CannotResume(f"There is no whole checkpoint of the run {run.id}{_reasons(catalog)}.")
        return self._continuation(run, is_announced=True)

    # ckpt_path=PATH

    def _by_path(self, path: str) -> ResumePlan:
        query, catalog = self._query, self._catalog
        if query.request is Request.AUTO_RESUME:  # the same command has branched from this file before
            for run in catalog.runs():
                is_its_origin = run.record is not None and canonical(path) in map(canonical, run.record.named_files)
                if is_its_origin and query.match(run) is Match.SAME:
                    if not (run.is_finished or self._is_alive(run)) and (run := self._reopened(run)).furthest:
                        return self._continuation(run, is_announced=True)
                    break
        directory = replace((query.directories or [query.requeue_directory])[-1], path=os.path.dirname(path) or ".")
        file = catalog.open(path, directory)
        if file is None or (header := file.header) is None:
            return ResumePlan(FitKind.BRANCH, path)
        record = catalog.records.get(header["run"])
        if record is None and (not is_ordinary(header) or header["run"] in directory.marked_runs):
            catalog.open_all(directory)
        run = next(run for run in catalog.runs() if run.id == header["run"])
        furthest = max([run.header, record.header] if record and record.furthest else [run.header], key=progress)
        is_unfinished = run.is_finished is False or (record is None and not is_ordinary(header) and not file.is_passed)
        is_furthest = (header["step"], header["batches"]) >= (furthest["step"], furthest["batches"])
        theirs, ours = header["identity"], query.identity
        is_same = not (identities.differences(theirs, ours) or identities.has_other_data(theirs, ours))
        if not (is_unfinished and is_furthest and is_same) or query.request is Request.AFRESH or self._is_alive(run):
            return ResumePlan(FitKind.BRANCH, path, header, record)
        own_files = record.own_files if record else run.own_files
        return ResumePlan(FitKind.CONTINUATION, path, header, record, own_files)

    # ckpt_path="last", auto_resume, a requeue, or nothing

    def _by_identity(self) -> ResumePlan:
        query, catalog = self._query, self._catalog
        search(catalog, query)
        runs = self._candidates()
        plan = None
        if not runs:
            plan = self._without_header()
        elif self._is_to_continue(runs[0]):
            plan = self._continuation(runs[0], is_announced=query.request is not Request.LAST)
        elif query.request is Request.AUTO_RESUME:
            plan = self._finished_before()
        plan = plan or self._left_to_lightning()
        if query.wants_a_run or plan.path:
            plan = self._despite_damage(plan, has_whole_files=bool(runs))
        is_unexplained = plan.path is None and not self._messages and query.request is not Request.AFRESH
        if is_unexplained and (line := advice(query, catalog.runs(), self._state)):
            self._messages.append(line)
        return plan

    def _candidates(self) -> list[SavedRun]:
        """The first is the one that the call means."""
        query = self._query
        runs = [run for run in self._catalog.runs() if not query.is_requeued_by_another_job(run)]
        runs = list(filter(query.has_come_back_to, runs)) or list(filter(query.may_mean, runs))
        if query.is_under_hydra and query.request is not Request.LAST:
            is_findable = [bool(run.record and run.record.is_under_hydra and not run.is_finished) for run in runs]
            runs = [self._reopened(run) if is_so else run for run, is_so in zip(runs, is_findable, strict=True)]
        runs = [run for run in runs if run.furthest or (run.is_finished and self._is_here(run))]
        # A name can vouch for a run with other data or another seed, but one that has ours is the better match.
        ours = query.identity
        close = [run for run in runs if not identities.has_other_data(run.identity, ours)]
        runs = [run for run in close if not identities.has_other_seed(run.identity, ours)] or close or runs
        while runs and runs[0].furthest and self._is_alive(runs[0]):
            if not self._messages:
                self._messages.append(f"The run of {runs[0].furthest.path} is still alive, so this is another one.")
            del runs[0]
        return runs

    def _is_here(self, run: SavedRun) -> bool:
        return bool(self._query.directories_of(run)) or self._query.is_under_hydra

    def _is_to_continue(self, run: SavedRun) -> bool:
        query = self._query
        if run.is_finished is not None:
            return not run.is_finished
        is_named = any(directory.is_named for directory in query.directories_of(run))
        return query.is_fit and (is_named or query.request is Request.AUTO_RESUME or query.has_come_back_to(run))

    def _continuation(self, run: SavedRun, *, is_announced: bool) -> ResumePlan:
        assert run.furthest is not None
        chosen, header, record = run.furthest, run.header, run.record
        if not header["marks_ordinary_files"]:  # without `exact_resume`, they do not say whose they are
            anonymous = [
                each for each in self._catalog.files if not each.has_state and each.directory == chosen.directory
            ]
            chosen = max([chosen, *anonymous], key=lambda file: file.step)
        for file, other in run.headers.items():
            if header["is_finite"] and not other["is_finite"] and other["step"] > header["step"]:
                self._warnings.append(f"Passing over {file.path}, whose weights are not finite.")
        if not header["is_finite"]:
            self._warnings.append(f"The weights in {chosen.path} are not finite, and the run has no better file.")
        late = [(other["serial"], file.path) for file, other in run.headers.items() if other["is_late"]]
        later = max(late)[1] if late and max(late)[0] > header["serial"] else None
        if is_announced:
            self._messages.append(f"Continuing this script's unfinished run from {chosen.path}")
        places = {directory.place for directory in self._query.directories}
        moves_back = record is not None and canonical(record.directories[0]) not in places
        moves_back &= self._query.run_prefix is not None or self._query.is_under_hydra
        if record is not None and moves_back:
            self._messages.append(f"Its checkpoints and logs stay where they are, as in {record.directories[0]}")
        return ResumePlan(FitKind.CONTINUATION, chosen.path, header, record, run.own_files, later, moves_back)

    def _finished_before(self) -> ResumePlan | None:
        """Only if the script's last life was ended in a later ``fit``. A script that got to its end starts anew."""
        query, ours = self._query, self._query.identity
        recorded = [SavedRun({}, record) for record in self._catalog.records.values()]
        runs = [run for run in recorded if identities.is_same_script(run.identity, ours)]
        own = next((run for run in runs if query.match(run) is Match.SAME), None)
        if own is None or own.record is None or not own.record.is_furthest_final or own.record.furthest is None:
            return None
        last = runs[0].identity
        is_followed = not runs[0].is_finished and last["ordinal"] > own.identity["ordinal"]
        is_ambiguous = own.identity["call"] != ours["call"] or (last["turn"] > 0 and identities.is_same_fit(last, ours))
        is_retry = last["attempt"] == ours["attempt"]
        if not is_followed or is_ambiguous or is_retry or self._is_alive(runs[0]) or not exists(own.record.furthest):
            return None
        self._messages.append(f"This fit had finished before the script was ended. Loading {own.record.furthest}")
        return ResumePlan(FitKind.FINISHED_BEFORE, own.record.furthest, own.header, own.record, moves_back=True)

    def _left_to_lightning(self) -> ResumePlan:
        """It takes the highest requeue file, whichever run or job has written it."""
        known = [file.path for file in self._catalog.files if file.header is not None]
        known += [path for record in self._catalog.records.values() for path in record.own_files]
        is_asked = self._query.request is not Request.AFRESH
        return ResumePlan(asks_lightning=is_asked, forbidden=list(filter(is_requeue_file, known)))

    def _without_header(self) -> ResumePlan | None:
        """A stop checkpoint of format 1, or of a ``CheckpointIO`` whose files we cannot read."""
        job, unclaimed = self._query.job, [file for file in self._catalog.files if file.header is None]
        requeue = [file for file in unclaimed if job is not None and is_requeue_file(file.path)]
        files = requeue.copy()
        if self._query.request is Request.LAST or requeue:
            files += [file for file in unclaimed if file.directory.is_named]
        stops = [file for file in files if OUR_NAME.fullmatch(os.path.basename(file.path)) and not file.is_passed]
        if job is not None and job["restarts"]:
            stops += requeue
        furthest = max(stops, key=lambda file: (file.step, len(file.path), file.path), default=None)
        if furthest is None or furthest.step < max(file.step for file in files):
            return None
        return ResumePlan(FitKind.BRANCH, furthest.path, own_files=[] if furthest in requeue else [furthest.path])

    def _despite_damage(self, plan: ResumePlan, *, has_whole_files: bool) -> ResumePlan:
        query, catalog = self._query, self._catalog
        meant = [run for run in catalog.runs() if query.may_mean(run) and not run.is_finished]
        ours = {directory.place for run in meant for directory in query.directories_of(run)}
        with_whole_files = {file.directory.place for file in catalog.files}
        # A logger's newest version that has nothing but damaged files may be ours too.
        newest = {directory.place for directory in query.directories[-1:]} - with_whole_files
        damaged = [bad for bad in catalog.damaged if bad.directory.is_named or bad.directory.place in ours | newest]
        unreadable = [bad for bad in catalog.unreadable if bad.directory.place in ours]
        bad_files = damaged + unreadable
        has_other = has_whole_files or plan.path or any(bad.directory.place in with_whole_files for bad in bad_files)
        if bad_files and not has_other:
            raise CannotResume(
                f"There is no whole checkpoint to continue from{_reasons(catalog)}. Remove these to start anew."
            )
        self._warnings += [f"Passing over {bad.path}, which is damaged: {bad.reason}." for bad in damaged]
        self._warnings += [f"Passing over {bad.path}, which cannot be read: {bad.reason}." for bad in unreadable]
        whole = [file for file in catalog.files if file.header is None and file.directory.is_named and file.step >= 0]
        if damaged and whole and plan.path is None and not has_whole_files:
            return ResumePlan(FitKind.BRANCH, max(whole, key=lambda file: file.step).path)
        return plan


def _reasons(catalog: Catalog) -> str:
    bad_files = catalog.damaged + catalog.unreadable
    return f" ({'; '.join(f'{bad.path}: {bad.reason}' for bad in bad_files)})" if bad_files else ""
