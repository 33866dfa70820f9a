"""Saves a ``fit`` that has failed, as it was when its last step finished."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

from ...base.console import announce
from ...base.errors import RankFailedError, StalledError
from ...base.log import debug, note_swallowed, swallowing
from ...base.report import describe
from ...control.ranks.group import Group
from ...control.ranks.handover import Election, Handover, Offer
from ...state.component import SaveRequest
from ...storage.records import StateDirectory
from ..following.failure import Incident
from ..resuming.introduction import is_pruning
from . import private_state
from .progress import FitProgress
from .taking_back import TakenBack, TakingBack, Unsavable
from .undo_points import UndoPoints
from .writer import Checkpoint, CheckpointWriter, PreparedSave, RankShare

# torchrun kills the survivors 30 s after a rank has died.
_OFFER_SECONDS = 10.0
_WRITING_SECONDS = 600.0
_MANY_FAILED_RUNS = 3
_MOST_INDICES = 256
_WITHIN_EPOCH = ("batch", "batch end", "validation", "validation end")


class ErrorSaver:
    def __init__(self, writer: CheckpointWriter, progress: FitProgress, state: StateDirectory) -> None:
        self._writer, self._progress, self._state = writer, progress, state
        self._run, self._host, self._trainer = writer.run, writer.run.host, writer.run.trainer
        self._follower = writer.follower
        self.points = UndoPoints(self._run, self._follower)
        self._taking_back = TakingBack(self._run, self._follower, self.points)

    def applies_to(self, error: BaseException) -> bool:
        is_training = self.points.is_active and not (self._progress.has_ended or self._progress.is_late)
        return is_training and error is not self._run.request.raised and not isinstance(error, StalledError)

    def save(self, error: BaseException) -> PreparedSave | str | None:
        """Returns the save on the rank that wrote it, and its path on the others."""
        peers, is_error = self._run.peers, isinstance(error, Exception) and not is_pruning(error)
        try:
            if not is_error:
                debug(f"{type(error).__name__} is control flow, so nothing is saved.")
                if isinstance(peers, Group):
                    with peers.handing_over() as handover:
                        handover.offer(Offer(is_veto=True))
                return None
            incident = self._incident(error)
            with swallowing("tell whether it is the same error again"):
                self._say_if_repeated(incident, error)
            return self._save_on_rank(incident, peers) if isinstance(peers, Group) else self._save_alone(incident)
        except Unsavable as reason:
            self._say_unsaved(str(reason))
        except RankFailedError as failure:
            self._say_unsaved(str(failure))
        except Exception as failure:
            note_swallowed(failure, "save after the error")
            self._say_unsaved(f"saving failed with {describe(failure)}")
        return None

    @contextmanager
    def _taken_back(self, incident: Incident) -> Iterator[TakenBack]:
        if self._trainer.global_step <= self._progress.step_at_start:
            raise _NothingNew
        arguments = self.points.arguments
        with self._taking_back.to_latest_point() as state:
            if self._trainer.global_step <= self._progress.step_at_start:
                raise _NothingNew
            if state.point is not self.points.latest:
                arguments = None
            debug(f"Taken back to the place {state.point.place!r}, after {state.finished} receivers.")
            with self._follower.parts.failure.describing(incident, state.finished, arguments, state.notes):
                yield state

    def _save_alone(self, incident: Incident) -> PreparedSave:
        with self._taken_back(incident):
            return self._writer.write("error", is_ending=True)

    # On ranks

    def _save_on_rank(self, incident: Incident, group: Group) -> PreparedSave | str | None:
        with group.handing_over() as handover, ExitStack() as undo:
            try:
                state = undo.enter_context(self._taken_back(incident))
                offer = Offer(self._trainer.global_step, self._position(state))
                if self._host.are_weights_sharded:
                    self._check_shards(state, group)
                    checkpoint, share = None, None
                else:
                    checkpoint = self._writer.dump()
                    share = self._writer.own_share(checkpoint, self._writer.request("", is_ending=True))
            except Exception as obstacle:
                debug("This rank has nothing to hand over.", obstacle)
                if (election := self._elect(handover, Offer(), None)).writer is None or self._host.are_weights_sharded:
                    raise
                return handover.await_report(election.writer, _WRITING_SECONDS)
            election = self._elect(handover, offer, share)
            if checkpoint is None:
                if election.writer is None or election.missing:
                    raise Unsavable(f"the weights are sharded, and {_ranks(election.missing)} could not save")
                return self._writer.write("error", is_ending=True)
            if election.writer is None:
                return None
            if election.writer != self._host.rank:
                return handover.await_report(election.writer, _WRITING_SECONDS)
            return self._write_for_all(checkpoint, election, handover)

    def _check_shards(self, state: TakenBack, group: Group) -> None:
        if not group.has_failed_alike:
            raise Unsavable("the weights are sharded, and not all ranks have had the same error")
        if state.point.place in ("batch", "validation") and self._host.has_open_sharded_pass:
            raise Unsavable("the weights are sharded, and the error came while they were gathered")

    def _position(self, state: TakenBack) -> str:
        """Between two collectives, the ranks may be at different places after the same batch."""
        place = "within an epoch" if state.point.place in _WITHIN_EPOCH else state.point.place
        return json.dumps([self._trainer.current_epoch, self._host.loops.batches_done, state.point.collectives, place])

    def _elect(self, handover: Handover, offer: Offer, share: RankShare | None) -> Election:
        # If the store has gone with rank 0, the next one is the only rank that all can count on.
        election = Election(1 if self._host.rank == 1 and offer.step is not None else None, [0])
        with swallowing("agree with the other ranks on who saves"):
            handover.offer(offer, None if share is None else private_state.to_bytes(share))
            election = handover.elect(min(_OFFER_SECONDS, self._run.settings.rank_timeout))
        debug(f"After the error, this rank has made {offer}, and the ranks have decided on {election}.")
        return election

    def _write_for_all(self, checkpoint: Checkpoint, election: Election, handover: Handover) -> PreparedSave:
        path = None
        try:
            shares = partial(self._shares, checkpoint, election, handover)
            save = self._writer.write_by_itself(checkpoint, "error", shares)
            path = save.path
            return save
        finally:
            with swallowing("tell the other ranks of the checkpoint"):
                handover.report(path)

    def _shares(
        self, checkpoint: Checkpoint, election: Election, handover: Handover, request: SaveRequest
    ) -> list[RankShare]:
        if not election.missing:
            with swallowing("read the other ranks' states"):
                return [cast("RankShare", private_state.from_bytes(each)) for each in handover.states()]
        who = _ranks(election.missing) if election.missing else "the other ranks"
        request.notes.append(f"it lacks the random generators and other state of {who}, which the error had cut off")
        return [self._writer.own_share(checkpoint, request)]

    # What it says

    def _incident(self, error: BaseException) -> Incident:
        point, loops = self.points.latest, self._host.loops
        place = "batch" if point is None else point.place
        return Incident(
            error=type(error).__qualname__,
            place=place,
            epoch=int(self._trainer.current_epoch),
            batch=int(loops.batches_completed),
            validation_batch=self._host.validation_batch if place == "validation" else None,
        )

    def _say_if_repeated(self, incident: Incident, error: BaseException) -> None:
        if incident != self._follower.parts.failure.earlier or isinstance(error, RankFailedError):
            return
        where, indices = f"in epoch {incident['epoch']}", []
        if incident["validation_batch"] is not None:
            where = f"at validation batch {incident['validation_batch']} {where}"
            indices = self._follower.parts.data.latest_indices("validation")
        elif incident["place"] in ("batch", "batch end"):
            where = f"at batch {incident['batch']} of epoch {incident['epoch']}"
            indices = self._follower.parts.data.latest_indices("train")
        samples = "".join(f" The batch has the dataset's indices {_shortened(each)}." for each in indices)
        announce(
            f"{self._run.peers.label}This is the same error again: {incident['error']} {where}.{samples}"
            " An exact resume will meet it each time, until the data or the code is mended. Nothing was skipped.",
            on_every_rank=True,
        )

    def _say_unsaved(self, reason: str) -> None:
        debug(f"Nothing is saved after the error: {reason or 'no step has finished in this life'}.")
        if reason:
            newest = self._writer.journal.furthest or self._writer.files.newest_of_checkpointers()
            which = f"The newest checkpoint is {newest}" if newest else "This run has no checkpoint"
            if not isinstance(peers := self._run.peers, Group) or peers.speaks_for_all:
                announce(f"No checkpoint was saved, since {reason}. {which}.", on_every_rank=True)

    def failed_runs_line(self, path: str) -> list[str]:
        """A sweep can fail a hundred times without anybody's watching."""
        with swallowing("count the failed runs"):
            records = (each for each in self._state.records() if each.state == "failed")
            files = {path, *(each.furthest for each in records if each.header["occasion"] == "error")}
            sizes = [os.path.getsize(each) for each in files if each is not None and os.path.isfile(each)]
            if len(sizes) >= _MANY_FAILED_RUNS:
                return [
                    f"{len(sizes)} failed runs now keep such a checkpoint, {sum(sizes) / 1e6:,.1f} MB in all."
                    " `python -m lightning_graceful runs` lists them, and PL_GRACEFUL_CHECKPOINT=0 saves none."
                ]
        return []


class _NothingNew(Unsavable):
    """No step has finished in this life."""


def _ranks(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
    return f"rank {listed}" if len(numbers) == 1 else f"ranks {listed}"


def _shortened(indices: object) -> str:
    if isinstance(indices, list) and len(indices) > _MOST_INDICES:
        return f"{indices[:_MOST_INDICES]} and {len(indices) - _MOST_INDICES} more"
    return str(indices)
