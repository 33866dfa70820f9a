"""Compares the identity of a saved run with that of the ``fit`` at hand."""

from .header import Identity

_NAMES = {
    "script": "the script",
    "arguments": "the arguments",
    "run_id": "run_id",
    "array_task": "the array task",
    "model": "the model's class",
}


def differences(one: Identity, other: Identity) -> list[str]:
    """In the command and the model, as a message names them."""
    found = [text for field, text in _NAMES.items() if one.get(field) != other.get(field)]
    return found + [f"the hyperparameter {name}" for name in other_hyperparameters(one, other)]


def other_hyperparameters(one: Identity, other: Identity) -> list[str]:
    ours, theirs = one["hyperparameters"], other["hyperparameters"]
    pairs = {name: (ours.get(name, ""), theirs.get(name, "")) for name in ours | theirs}
    return [name for name, pair in pairs.items() if _both_say_otherwise(*pair)]


def has_same_command(one: Identity, other: Identity) -> bool:
    return all(one.get(field) == other.get(field) for field in ("script", "arguments", "run_id", "array_task"))


def is_same_script(one: Identity, other: Identity) -> bool:
    """Also where each of its fits has a ``run_id`` of its own, or is a job of a multirun."""
    is_same_launch = one["launch"] == other["launch"] and one["array_task"] == other["array_task"]
    return (is_same_launch and one["call"] == other["call"]) or has_same_command(one, other)


def has_other_data(one: Identity, other: Identity) -> bool:
    """Only in what both know: a data module has more attributes once it has been set up."""
    return any(_both_say_otherwise(value, other["data"].get(name)) for name, value in one["data"].items())


def has_other_seed(one: Identity, other: Identity) -> bool:
    # Format 2, which has no call, knew only of `seed_everything`.
    if one["call"] is None or other["call"] is None:
        return _both_say_otherwise(one["seed"], other["seed"])
    return one["seed"] != other["seed"]


def is_named_apart(one: Identity, other: Identity) -> bool:
    return _both_say_otherwise(one["run_id"], other["run_id"]) or _both_say_otherwise(
        one["array_task"], other["array_task"]
    )


def is_same_fit(one: Identity, other: Identity) -> bool:
    return not (differences(one, other) or has_other_data(one, other) or has_other_seed(one, other))


def is_told_from_twins(saved: Identity, ours: Identity) -> bool:
    """Whether more than its position shows that the saved run is this one of a script's equal fits.

    A script that skips finished fits moves the others up, so a later turn of a loop proves nothing.
    """
    if saved["call"] is None:
        return saved["ordinal"] == ours["ordinal"]
    if not (saved["twins"] or ours["twins"]):
        return True
    return saved["call"] == ours["call"] and not (saved["turn"] or ours["turn"])


def _both_say_otherwise(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other
