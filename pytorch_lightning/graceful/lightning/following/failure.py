"""What a checkpoint from an error has beyond a stop's: the error, and how far the hook that it fell into had got."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypedDict, cast

from ...state.component import Component, Frozen, Place, SaveRequest
from ...state.values import Unstorable, dumps, loads
from ..internals.host import Host
from ..internals.loop_note import set_steps_logged, steps_logged

NAME = "failure"
HOOKS: dict[Place, str] = {
    "batch end": "on_train_batch_end",
    "validation end": "on_validation_end",
    "epoch end": "on_train_epoch_end",
}
_BATCH_BYTES = 64_000_000
_CALLBACK_BYTES = 1_000_000


class Incident(TypedDict):
    """Two that are equal are the same error at the same place."""

    error: str
    place: str
    epoch: int
    batch: int
    validation_batch: int | None


class FailureState(TypedDict):
    incident: Incident
    rank: int
    """Whose state this is. A survivor's file has only its own."""
    finished: int
    """How many receivers of the open hook had returned."""
    arguments: bytes | None
    """The outputs and the batch, for ``on_train_batch_end``."""
    steps_logged: int
    own_states: dict[str, bytes]
    """Lightning's file has those of the rank that writes it, which may have been further on in the batch."""


class Failure(Component):
    def __init__(self, host: Host) -> None:
        self._host, self._trainer = host, host.trainer
        self._state: FailureState | None = None
        self._notes: list[str] = []
        self.earlier: Incident | None = None
        """What the checkpoint that this life began with was saved for."""

    @contextmanager
    def describing(
        self, incident: Incident, finished: int, arguments: tuple[object, ...] | None, notes: list[str]
    ) -> Iterator[None]:
        """For the snapshots that the body takes. ``notes`` are reasons why a resume will not be exact."""
        self._state = FailureState(
            incident=incident,
            rank=int(self._trainer.global_rank),
            finished=finished,
            arguments=_stored(arguments, _BATCH_BYTES) if arguments is not None else None,
            steps_logged=steps_logged(self._host),
            own_states={} if self._trainer.is_global_zero else self._own_states(),
        )
        self._notes = notes
        try:
            yield
        finally:
            self._state, self._notes = None, []

    def _stateful(self) -> Mapping[str, object]:
        """A checkpoint callback and a Timer act only together with the other ranks."""
        common = (self._host.pl.callbacks.Checkpoint, self._host.pl.callbacks.Timer)
        callbacks = {each.state_key: each for each in self._host.callbacks if not isinstance(each, common)}
        configs = enumerate(self._trainer.lr_scheduler_configs)
        return callbacks | {f"scheduler {number}": each.scheduler for number, each in configs if each.reduce_on_plateau}

    def _own_states(self) -> dict[str, bytes]:
        states = {key: each.state_dict() for key, each in self._stateful().items()}  # type: ignore[attr-defined]
        return {key: stored for key, state in states.items() if state and (stored := _stored(state, _CALLBACK_BYTES))}

    def freeze(self, place: Place) -> Frozen:
        def finish(saving: SaveRequest) -> FailureState | None:
            saving.notes.extend(self._notes)
            return self._state

        return finish

    def load_state_dict(self, state: object, notes: list[str]) -> None:
        if (saved := cast("FailureState | None", state)) is None:
            return
        self.earlier = saved["incident"]
        set_steps_logged(self._host, saved["steps_logged"])
        for key, each in self._stateful().items():
            if key in saved["own_states"] and not self._trainer.is_global_zero:
                each.load_state_dict(loads(saved["own_states"][key]))  # type: ignore[attr-defined]


def _stored(value: object, limit: int) -> bytes | None:
    with suppress(Unstorable):
        return dumps(value, limit)
    return None


def arguments_of(state: FailureState | None) -> tuple[object, ...] | None:
    with suppress(Unstorable):
        if state is not None and state["arguments"] is not None:
            return cast("tuple[object, ...]", loads(state["arguments"]))
    return None
