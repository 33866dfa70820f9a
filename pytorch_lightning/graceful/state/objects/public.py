"""What of an object's changes may go into a checkpoint that people publish."""

from typing import cast

from ..changes import ALIASES, Change, Changes, Kind, Outline, Path, leads_through_item, without_keys
from .aliases import Alias
from .signatures import digest_of

WITHHELD = "is more than a single number, so only the run's own folder and its stop checkpoints hold it"


def public_changes(changes: Changes) -> Changes:
    """Generators and single numbers stay. Of all else a digest stays, so that a resume can tell whether it differs."""
    public = {without_keys(path): _public(path, change) for path, change in changes.items() if path != ALIASES}
    if ALIASES in changes:
        shared = map(Alias._make, cast("list[tuple[object, ...]]", changes[ALIASES].state))
        kept = [tuple(each) for each in shared if _is_public_alias(each, public)]
        public[ALIASES] = Change(Kind.ALIASES, kept)
    return public


def _is_public_alias(alias: Alias, public: Changes) -> bool:
    is_stored = alias.attribute in public and public[alias.attribute].kind is Kind.SINGLE
    return is_stored and not leads_through_item(alias.origin)


def _public(path: Path, change: Change) -> Change:
    if change.kind is Kind.REWIND and isinstance(change.state, Change):
        change = change._replace(state=_public(path, change.state))
    if change.kind is Kind.RESULT:
        return Change(Kind.UNSAVED, signature=change.signature, reason=WITHHELD)
    # The items of a container can be a sample or its label.
    is_item = leads_through_item(path)
    if change.kind is Kind.VALUE or (change.kind is Kind.SINGLE and is_item):
        return Change(Kind.LOST, signature=change.signature, reason=WITHHELD)
    if change.kind is Kind.NUMBER and is_item:
        return Change(Kind.LOST, signature=digest_of(change.state), reason=WITHHELD)
    if is_item and type(change.signature) in (int, float):
        return change._replace(signature=digest_of(change.signature))
    return change


def public_starts(starts: dict[Path, list[Outline]], public: Changes) -> dict[Path, list[Outline]]:
    """Of what is still restored, and without its leaves: the new script's are not merged into a single number."""
    return {
        path: [{keys: leaf for keys, leaf in outline.items() if not keys} for outline in outlines]
        for path, outlines in starts.items()
        if path in public and public[path].kind in (Kind.NUMBER, Kind.SINGLE)
    }
