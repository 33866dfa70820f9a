"""What makes two lives the same run. Only digests are stored, since a command line can hold secrets."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypedDict

from ..base.console import is_notebook_kernel
from . import slurm


class Identity(TypedDict):
    script: str
    arguments: str
    run_id: str | None
    array_task: str | None
    model: str
    hyperparameters: dict[str, str]
    ordinal: int
    """How many fits came before it in the process."""


def identify(model: type, hyperparameters: Mapping[str, object], ordinal: int, run_id: str | None) -> Identity:
    # A kernel's arguments change with every start, and its cells are run in any order.
    is_kernel = is_notebook_kernel()
    script, *arguments = [""] if is_kernel or run_id else sys.argv or [""]
    return Identity(
        script=_digest(os.path.basename(script)),
        arguments=_digest(list(_without_checkpoint(arguments))),
        run_id=run_id and _digest(run_id),
        array_task=slurm.array_task(),
        model=model.__qualname__,
        hyperparameters={str(name): _digest(value) for name, value in hyperparameters.items()},
        ordinal=0 if is_kernel else ordinal,
    )


def differences(one: Identity, other: Identity) -> list[str]:
    names = {
        "script": "the script",
        "arguments": "the arguments",
        "run_id": "run_id",
        "array_task": "the array task",
        "model": "the model's class",
        "ordinal": "its place among the script's fits",
    }
    found = [text for name, text in names.items() if one.get(name) != other.get(name)]
    ours, theirs = one["hyperparameters"], other["hyperparameters"]
    return found + [f"the hyperparameter {name}" for name in ours | theirs if ours.get(name) != theirs.get(name)]


def has_same_command(one: Identity, other: Identity) -> bool:
    return all(one.get(name) == other.get(name) for name in ("script", "arguments", "run_id"))


def _without_checkpoint(arguments: list[str]) -> Iterator[str]:
    """Asking for a resume does not make it another run."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before != "--ckpt_path" and argument.partition("=")[0] != "--ckpt_path":
            yield argument


def _digest(value: object) -> str:
    return hashlib.sha256(_text(value).encode(errors="replace")).hexdigest()[:16]


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return str(sorted((str(key), _text(item)) for key, item in value.items()))
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text, value)))
    if isinstance(value, list | tuple):
        return str([_text(item) for item in value[:1000]])
    with suppress(Exception):
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    return type(value).__qualname__
