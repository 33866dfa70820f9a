"""What a checkpoint says of itself: whose it is, and how far that run had got. It holds no text of the user's."""

import hashlib
from collections.abc import Mapping
from typing import Literal, TypedDict, cast

from .log_position import LogPosition

KEY = "lightning_graceful"
FORMAT = 3

Occasion = Literal["stop", "error", "requeue", "autosave", "ordinary", "hook"]
"""``ModelCheckpoint`` writes ordinary files, and the user's own code those of a hook. We write the others."""


class Identity(TypedDict):
    """What makes two lives the same run, as digests."""

    script: str
    arguments: str
    run_id: str | None
    array_task: str | None
    model: str
    hyperparameters: dict[str, str | None]
    """None is a value that only asks for the resume, and so equals any."""
    seed: str | None
    data: dict[str, str]
    # Its place among the fits of its process
    launch: str | None
    """The command line of the process, also where a ``run_id`` or a job's overrides take its place above."""
    ordinal: int
    """How many came before it."""
    sharers: int
    """How many of those had the same command and wrote to the same place."""
    twins: int
    """How many of those were the same in all of the above too."""
    turn: int
    """How many of those came from the same call, as in a loop."""
    call: str | None
    """The lines that called ``fit``, and the Trainer's limits."""
    attempt: str | None
    """The same for a ``fit`` and its retries within one process."""


class Job(TypedDict):
    name: str
    step: str | None
    restarts: int


class Header(TypedDict):
    run: str
    identity: Identity
    job: Job | None
    names: list[str]
    """Digests of the patterns by which the run's checkpoint callbacks name their files."""
    name: str
    occasion: Occasion
    saved_at: float
    serial: int
    epoch: int
    step: int
    batches: int
    world_size: int
    limits: list[float]
    """The highest ``max_steps`` and ``max_epochs`` of the run's lives."""
    settings: dict[str, str]
    """The numbers that the script gave its optimizers, schedulers and callbacks, and that a checkpoint overrules."""
    is_at_limit: bool
    is_cut_short: bool
    """A limit has ended the epoch early."""
    is_late: bool
    """It was saved after the stop checkpoint of a life that a limit has ended."""
    is_mid_step: bool
    """Also for a survivor's file. Any other file of the same step is better to go on from."""
    is_finite: bool
    marks_ordinary_files: bool
    """Whether the run's ordinary checkpoints have a header too."""
    logs: list[LogPosition]
    format_2_directory: str | None
    """Where a file of format 2 was saved. Its run has markers in the place of a record."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def is_ordinary(header: Header) -> bool:
    return header["occasion"] in ("ordinary", "hook")


def header_in(checkpoint: Mapping[str, object]) -> Header | None:
    entry = checkpoint.get(KEY)
    if not isinstance(entry, dict) or not isinstance(header := entry.get("header"), dict):
        return None
    if entry.get("format") == 2 and header.keys() >= {"identity", "seeds", "names", "directory"}:
        header = _from_format_2(header)
    elif entry.get("format") != FORMAT:
        return None
    return cast("Header", header) if header.keys() >= Header.__required_keys__ else None


def _from_format_2(header: dict[str, object]) -> dict[str, object]:
    old, seed = cast("Identity", header["identity"]), cast("list[str | None]", header["seeds"])[0]
    place = dict.fromkeys(("sharers", "twins", "turn"), old["ordinal"]) | dict.fromkeys(("launch", "call", "attempt"))
    identity = {**old, **place, "model": digest(old["model"]), "seed": seed and digest(seed), "data": {}}
    return header | {
        "identity": identity,
        "names": list(map(digest, cast("list[str]", header["names"]))),
        "limits": [],
        "settings": {},
        "is_finite": True,
        "format_2_directory": header["directory"],
    }
