"""The fits that this process has made, among which a new one finds its place.

It is kept outside the runs, since spawned ranks do not know what their launcher has done before.
"""

from dataclasses import dataclass

from ...base.console import is_notebook_kernel
from ...storage import identity as identities
from ...storage.header import Identity


@dataclass(frozen=True)
class EndedFit:
    identity: Identity
    outputs: str
    """Where the script had told it to write."""
    data_at_the_end: dict[str, str]
    """Training may change a dataset, which is then still the same data to a retry."""
    is_finished: bool


class FitHistory:
    def __init__(self) -> None:
        self._fits: list[EndedFit] = []

    def place(self, identity: Identity, outputs: str) -> Identity:
        """Fills in the place of a ``fit`` that is about to begin."""
        if (unfinished := self._retried_by(identity)) is not None:
            return unfinished.identity
        placed = identity.copy()
        if self._fits and identities.is_same_fit(self._fits[-1].identity, identity):
            placed["attempt"] = self._fits[-1].identity["attempt"]  # a limit may have left that run unfinished
        if is_notebook_kernel():  # its cells are run in any order
            return placed
        same_place = (fit.identity for fit in self._fits if fit.outputs == outputs)
        sharers = [other for other in same_place if identities.has_same_command(other, identity)]
        twins = [other for other in sharers if identities.is_same_fit(other, identity)]
        placed["ordinal"], placed["sharers"], placed["twins"] = len(self._fits), len(sharers), len(twins)
        placed["turn"] = sum(other["call"] == identity["call"] for other in twins)
        return placed

    def _retried_by(self, identity: Identity) -> EndedFit | None:
        """The last fit, if it has not finished and this is the same again, perhaps with a smaller batch."""
        if not self._fits or (last := self._fits[-1]).is_finished:
            return None
        changed = identities.other_hyperparameters(last.identity, identity)
        is_same = len(identities.differences(last.identity, identity)) == len(changed)
        is_same &= all("batch" in name.lower() for name in changed)
        is_same &= not identities.has_other_seed(last.identity, identity)
        has_same_data = identity["data"] == last.data_at_the_end or not identities.has_other_data(
            last.identity, identity
        )
        return last if is_same and has_same_data else None

    def add(self, fit: EndedFit) -> None:
        if (
            self._fits
            and not self._fits[-1].is_finished
            and self._fits[-1].identity["attempt"] == fit.identity["attempt"]
        ):
            self._fits.pop()
        self._fits.append(fit)

    def for_evaluation(self, identity: Identity) -> Identity:
        """``validate``, ``test`` and ``predict`` mean the run of the last fit of their model, if there is one."""
        earlier = (fit.identity for fit in reversed(self._fits) if not identities.differences(fit.identity, identity))
        without_data = identity.copy()
        without_data["data"] = {}
        return next(earlier, without_data)
