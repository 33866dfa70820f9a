"""Writes one snapshot into one checkpoint, on all ranks or on none. Every kind of save goes this way."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, cast

from ...base.log import swallowing
from ...state.component import SaveRequest
from ...state.generators import undisturbed
from ...state.stored import RankState
from ...storage import slurm
from ...storage.header import FORMAT, KEY, Header, Occasion
from ...storage.locations import free_path
from ...storage.log_position import public_positions
from ..following.follower import Follower
from ..internals.checkpointing import TrainerFiles
from ..internals.loggers.continuing import log_positions
from ..run import Run
from . import private_state, weights
from .headers import Headers
from .journal import RunJournal
from .private_state import PrivateState

Checkpoint = dict[str, object]


class RankShare(TypedDict):
    state: RankState
    is_finite: bool


@dataclass(frozen=True)
class PreparedSave:
    checkpoint: Checkpoint
    path: str
    header: Header | None
    """None on a rank that writes nothing of ours."""


@dataclass(frozen=True)
class CheckpointWriter:
    run: Run
    files: TrainerFiles
    follower: Follower
    headers: Headers
    journal: RunJournal

    def write(self, occasion: Occasion, *, is_ending: bool) -> PreparedSave:
        """Saves a file of our own. Raises on all ranks if it fails on any."""
        with ExitStack() as reservation:
            save = self.prepare(occasion, reservation, is_ending=is_ending)
            self.run.peers.together(partial(self.files.write, save.checkpoint, save.path))
        self.commit(save)
        return save

    def prepare(self, occasion: Occasion, reservation: ExitStack, *, is_ending: bool) -> PreparedSave:
        together = self.run.peers.together
        path = self.run.trainer.strategy.broadcast(together(partial(self._free_path, occasion, reservation)))
        checkpoint = together(self.dump)
        request = self.request(path, is_ending=is_ending)
        shares = self.collect(checkpoint, request)
        return PreparedSave(checkpoint, path, together(partial(self.add_entry, checkpoint, occasion, request, shares)))

    def write_by_itself(
        self, checkpoint: Checkpoint, occasion: Occasion, shares: Callable[[SaveRequest], list[RankShare]]
    ) -> PreparedSave:
        """On any one rank, without a collective."""
        path = self._own_name("interrupted")
        request = self.request(path, is_ending=True)
        header = self.add_entry(checkpoint, occasion, request, shares(request))
        self.files.write_by_itself(checkpoint, path)
        self.commit(save := PreparedSave(checkpoint, path, header))
        return save

    def request(self, path: str, *, is_ending: bool) -> SaveRequest:
        timeout = self.run.settings.worker_waits.for_state
        return SaveRequest(is_ordinary=False, is_ending=is_ending, is_on_all_ranks=True, timeout=timeout, path=path)

    def commit(self, save: PreparedSave) -> None:
        """Once the file is whole."""
        if save.header is not None:
            self.journal.note_saved(save.path, save.header)

    def _free_path(self, occasion: Occasion, reservation: ExitStack) -> str:
        trainer = self.run.trainer
        if not trainer.is_global_zero:
            return ""
        if occasion == "requeue":
            return reservation.enter_context(slurm.reserved(self.files.requeue_path()))
        return self._own_name("autosave" if occasion == "autosave" else "interrupted")

    def _own_name(self, prefix: str) -> str:
        trainer = self.run.trainer
        return free_path(self.files.directories()[0], prefix, trainer.current_epoch, trainer.global_step)

    def dump(self) -> Checkpoint:
        # A run that goes on must not notice that the user's `state_dict` was called.
        with undisturbed(self.run.trainer.strategy.root_device):
            return self.files.dump()

    def own_share(self, checkpoint: Checkpoint, request: SaveRequest, hook: str | None = None) -> RankShare:
        is_finite = True
        with swallowing("tell whether the weights are finite"):
            is_finite = weights.are_finite(self.run.trainer.lightning_module)
        return RankShare(state=self.follower.pack(checkpoint, request, hook), is_finite=is_finite)

    def collect(self, checkpoint: Checkpoint, request: SaveRequest, hook: str | None = None) -> list[RankShare]:
        """The shares that this rank's file gets: none where it writes no file."""
        trainer, peers = self.run.trainer, self.run.peers
        if trainer.world_size == 1 or not request.is_on_all_ranks:
            return [self.own_share(checkpoint, request, hook)]
        own = peers.together(lambda: private_state.to_bytes(self.own_share(checkpoint, request, hook)))
        payloads = peers.collect(own)
        if not payloads and self.files.is_written_by_each_rank:  # only this rank will read this rank's file
            return [cast("RankShare", private_state.from_bytes(own))] * trainer.world_size
        return [cast("RankShare", private_state.from_bytes(payload)) for payload in payloads]

    def add_entry(
        self, checkpoint: Checkpoint, occasion: Occasion, request: SaveRequest, shares: list[RankShare]
    ) -> Header | None:
        if not shares:
            return None
        is_finite = all(share["is_finite"] for share in shares)
        header = self.headers.make(occasion, request.path, is_mid_step=bool(request.notes), is_finite=is_finite)
        positions, whole = log_positions(self.run.trainer), [share["state"]["whole"] for share in shares]
        header["logs"] = public_positions(positions) if request.is_ordinary else positions
        self.journal.open(header)
        if request.is_ordinary and self.run.trainer.is_global_zero:
            self.journal.store_state(header, PrivateState(header["saved_at"], whole, positions).to_bytes())
        ranks = [share["state"]["public"] for share in shares] if request.is_ordinary else whole
        checkpoint[KEY] = {"format": FORMAT, "header": header, "ranks": ranks}
        return header
