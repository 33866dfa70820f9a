"""Where today's loaders are not the saved ones: keep the order and the share of the epoch that is done."""

from ..objects.restoring import Changes
from .loaders import FollowedLoader, LoaderState
from .passes import NEW_POOL, PassState

WORKER_SETTINGS = {"number of workers", "persistent_workers"}
DATA_SETTINGS = {"kind of loader", "dataset length", "number of batches"}


def rescaled(used: int, first: tuple[FollowedLoader, LoaderState], world_size_before: int, world_size: int) -> int:
    """The number of batches that has as many samples."""
    loader, saved = first
    before, now = (int(shape["batch size"] or 1) for shape in (saved["shape"], loader.shape(may_ask=False)))
    return used * before * world_size_before // (now * world_size)


def approximate(saved: LoaderState, loader: FollowedLoader, used: int, is_same_data: bool) -> LoaderState:
    state = saved if is_same_data else _keeping(saved, ("global", "generator", "stamp"))
    state = LoaderState(**{**state, "workers": NEW_POOL, "own_state": None, "served": used})
    if (current := state["current"]) is not None:
        workers = NEW_POOL.copy()
        workers["are_reused"] = current["workers"]["are_reused"]
        state["current"] = PassState(
            origin=current["origin"],
            first_fetch=current["first_fetch"],
            marks=[],
            fetched=used % loader.length if loader.length else used,
            ahead=0,
            is_exhausted=False,
            checks={},
            workers_at_start=workers,
            workers=workers,
            own_state=None,
            held=None,
        )
    return state


def borrowed(saved: LoaderState) -> LoaderState:
    """For a rank that has only another's state: that rank's generators and lists would give it that rank's data."""
    state = _keeping(saved, ("global",))
    state["workers"], state["contents"] = NEW_POOL, {}
    if (current := state["current"]) is not None:
        current["workers"] = current["workers_at_start"] = NEW_POOL
        current["checks"], current["held"] = {}, current["held"] if not current["ahead"] else None
    return state


def _keeping(saved: LoaderState, kinds: tuple[str, ...]) -> LoaderState:
    def kept(changes: Changes) -> Changes:
        return {path: entry for path, entry in changes.items() if entry[0] in kinds}

    state = saved.copy()
    state["belongings"] = kept(saved["belongings"])
    if saved["current"] is not None:
        current = state["current"] = saved["current"].copy()
        current["origin"], current["marks"] = kept(current["origin"]), list(map(kept, current["marks"]))
        current["first_fetch"] = current["first_fetch"] and kept(current["first_fetch"])
    return state
