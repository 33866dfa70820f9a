"""How the script that resumes compares with the one that saved, as far as all kinds of state need to know."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .changes import Changes, Kind, Path, without_keys
from .objects.baseline import Baseline, digest_of_state


@dataclass(kw_only=True)
class ScriptComparison:
    is_continuation: bool
    is_from_finished_run: bool
    has_same_seeds: bool
    """Whether all of the process's own generators start as they did."""
    has_same_global_seed: bool
    """That of ``seed_everything``, which is all that older formats tell."""
    reseeded: list[str] = field(default_factory=list)
    """The generators that the run drew from, and that a branch leaves as its script starts them."""

    def note_reseeded(self, names: Iterable[str]) -> None:
        self.reseeded += names

    def keeps_generator(self, old_start: int | None, new_start: int | None, are_starts_known: bool) -> bool:
        if self.is_continuation:
            return True
        if not are_starts_known:
            return self.has_same_global_seed
        return old_start is not None and old_start == new_start

    def generators_to_leave(
        self, changes: Changes, starts: dict[Path, int] | None, baseline: Baseline
    ) -> dict[Path, bool]:
        """The saved generators that are not to be restored, each with whether the run had drawn from it."""
        left, now = {}, baseline.generator_starts()
        for path, change in changes.items():
            old = (starts or {}).get(without_keys(path))
            if change.kind is Kind.GENERATOR:  # noqa: SIM102
                if not self.keeps_generator(old, now.get(without_keys(path)), are_starts_known=starts is not None):
                    left[path] = old != digest_of_state(change.state)
        return left
