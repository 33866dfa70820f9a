"""Makes another state of a loader's saved one: for a public file, for other data, for other ranks or other seeds."""

from collections.abc import Callable

from ..changes import PARTIAL, RANDOM_KINDS, Change, Changes, Kind, without_keys
from ..objects.public import public_changes
from ..values import dumps
from .loaders import FollowedLoader, LoaderState
from .passes import NEW_POOL, OwnState, PassState, PoolState

WORKER_SETTINGS = {"number of workers", "persistent_workers"}
DATA_SETTINGS = {"kind of loader", "dataset length", "number of batches"}


def _mapped(saved: LoaderState, convert: Callable[[Changes], Changes]) -> LoaderState:
    """A copy in which all changes are converted: the loader's, its pass's and its workers'."""

    def of_pool(pool: PoolState) -> PoolState:
        states = pool["states"] and [None if each is None else convert(each) for each in pool["states"]]
        return PoolState(base_seed=pool["base_seed"], states=states, are_reused=pool["are_reused"])

    state = saved.copy()
    state["changes"], state["workers"] = convert(saved["changes"]), of_pool(saved["workers"])
    if saved["current"] is not None:
        current = state["current"] = saved["current"].copy()
        current["origin"], current["fetch_states"] = (
            convert(current["origin"]),
            list(map(convert, current["fetch_states"])),
        )
        current["first_fetch"] = current["first_fetch"] and convert(current["first_fetch"])
        current["workers"], current["workers_at_start"] = (
            of_pool(current["workers"]),
            of_pool(current["workers_at_start"]),
        )
    return state


def _keeping(saved: LoaderState, kinds: tuple[Kind, ...]) -> LoaderState:
    return _mapped(
        saved, lambda changes: {path: each for path, each in changes.items() if each.kind in kinds} | PARTIAL
    )


def public(saved: LoaderState) -> LoaderState:
    """Without a batch, and without the loader's own state, unless Lightning has put that into the file."""

    def of_own(own_state: OwnState) -> OwnState:
        return "withheld" if isinstance(own_state, bytes) else own_state

    state = _mapped(saved, public_changes)
    state["contents"] = {without_keys(path): leaf for path, leaf in saved["contents"].items()}
    state["in_use"], state["own_state"] = list(map(without_keys, saved["in_use"])), of_own(saved["own_state"])
    if (current := state["current"]) is not None:
        current["own_state"] = of_own(current["own_state"])
        current["held"] = current["held"] if current["held"] == dumps([]) else None
    return state


def for_other_data(saved: LoaderState) -> LoaderState:
    return _keeping(saved, RANDOM_KINDS)


def for_moved_data(saved: LoaderState, *, is_silent: bool) -> LoaderState:
    """A list that training has changed may name files in the old folder."""
    if is_silent:
        return _keeping(saved, (*RANDOM_KINDS, Kind.NUMBER, Kind.SINGLE))

    def without_value(change: Change) -> Change:
        reason = "was changed by training, and may name files in another folder"
        return Change(Kind.UNSAVED, signature=change.signature, reason=reason) if change.kind is Kind.VALUE else change

    return _mapped(saved, lambda changes: {path: without_value(each) for path, each in changes.items()})


def reseeded(saved: LoaderState, own: Changes, base_seed: int, *, is_indexed: bool) -> LoaderState:
    """For a branch. The pass gets its old order, and then the generators go on from the script's ``own`` states."""
    state = _mapped(saved, dict)
    state["changes"] |= own
    pools = [state["workers"]]
    if is_indexed and state["current"] is not None:  # a replay needs the old workers
        pools.append(state["current"]["workers"])
    for pool in pools:
        if pool["base_seed"] is not None:
            pool["base_seed"] = base_seed
        for changes in filter(None, pool["states"] or ()):
            for path in [path for path, change in changes.items() if change.kind in RANDOM_KINDS]:
                del changes[path]
    return state


def rescaled(used: int, first: tuple[FollowedLoader, LoaderState], world_size_before: int, world_size: int) -> int:
    """The number of batches that has as many samples."""
    loader, saved = first
    before, now = (int(shape["batch size"] or 1) for shape in (saved["shape"], loader.shape(may_ask=False)))
    return used * before * world_size_before // (now * world_size)


def approximate(saved: LoaderState, loader: FollowedLoader, used: int) -> LoaderState:
    """For a loader of another shape: keeps the order, and the share of the epoch that is done."""
    state = LoaderState(**{**saved, "workers": NEW_POOL, "own_state": None, "served": used})
    if (current := state["current"]) is not None:
        workers = NEW_POOL.copy()
        workers["are_reused"] = current["workers"]["are_reused"]
        state["current"] = PassState(
            origin=current["origin"],
            first_fetch=current["first_fetch"],
            fetch_states=[],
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
    state = _keeping(saved, (Kind.GLOBAL,))
    state["workers"], state["contents"] = NEW_POOL, {}
    if (current := state["current"]) is not None:
        current["workers"] = current["workers_at_start"] = NEW_POOL
        current["checks"], current["held"] = {}, current["held"] if not current["ahead"] else None
    return state
