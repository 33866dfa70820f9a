"""Reads the settings from ``configure`` and from the environment."""

import difflib
import math
import os
import re
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Literal, NamedTuple, get_args

OnInterrupt = Literal["raise", "return", "exit"]
Duration = float | str | timedelta

_PREFIX = "PL_GRACEFUL_"
_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([a-z]*)\s*")
# These cannot be caught, or report a fault or a child's end.
_NO_STOP_SIGNALS = {"SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGCHLD"}


class WorkerWaits(NamedTuple):
    """In seconds. Users set all three with ``worker_timeout``."""

    to_leave: float
    for_batch: float
    """While a stop finishes an accumulation."""
    for_state: float
    """For the batches that persistent workers have ahead, when a checkpoint is saved between two passes."""


class Settings(NamedTuple):
    on_interrupt: OnInterrupt = "raise"
    checkpoint: bool = True
    worker_timeout: float = 1.0
    rank_timeout: float = 60.0
    exact_resume: bool = True
    autosave: float | Literal["auto"] | None = None
    auto_resume: bool = False
    run_id: str | None = None
    stop_timeout: float | None = None
    stall_timeout: float | None = None
    stop_signals: tuple[int, ...] = ()
    state_dir: str = ".lightning_graceful"
    resume: str | None = None

    @property
    def has_deadline(self) -> bool:
        return bool(self.stop_timeout or self.stall_timeout)

    @property
    def worker_waits(self) -> WorkerWaits:
        return WorkerWaits(to_leave=self.worker_timeout, for_batch=self.worker_timeout, for_state=self.worker_timeout)


class SettingError(ValueError):
    """A setting has a value that it does not accept."""


def _seconds(text: str) -> float:
    amounts = _AMOUNT.findall(text)
    if not amounts or _AMOUNT.sub("", text) or (len(amounts) > 1 and not all(unit for _, unit in amounts)):
        seconds = float(text)
    else:
        seconds = sum(float(number) * _UNITS[unit] for number, unit in amounts)
    if not 0 <= seconds < math.inf:
        raise ValueError(text)
    return seconds


def _seconds_or_off(text: str) -> float | None:
    return None if text == "none" or _SWITCH.get(text) is False else _seconds(text) or None


def _autosave(text: str) -> float | str | None:
    return "auto" if text in ("auto", "on", "true", "yes") else _seconds_or_off(text)


def _signals(text: str) -> tuple[int, ...]:
    names = [] if text in ("none", "off") else text.upper().replace(",", " ").split()
    found = [
        signal.Signals(int(name)) if name.isdigit() else signal.Signals[f"SIG{name.removeprefix('SIG')}"]
        for name in names
    ]
    if _NO_STOP_SIGNALS.intersection(each.name for each in found):
        raise ValueError(text)
    return tuple(dict.fromkeys(found))


def _local_directory(text: str) -> str:
    if not text or "://" in text or "\0" in text:
        raise ValueError(text)
    return os.path.expanduser(text)


def _run_to_resume(text: str) -> str | None:
    if text in ("", "none", "off"):
        return None
    if not re.fullmatch("new|[0-9a-f]+", text):
        raise ValueError(text)
    return text


class _Reader(NamedTuple):
    parse: Callable[[str], object]
    accepts: str
    keeps_case: bool = False


_DURATION = "seconds, or a duration such as 0.5, 30s, 10 min or 1h"
_ON_OR_OFF = _Reader(_SWITCH.__getitem__, "1/0, true/false, yes/no or on/off")
_READERS = {
    "on_interrupt": _Reader({mode: mode for mode in get_args(OnInterrupt)}.__getitem__, "raise, return or exit"),
    "checkpoint": _ON_OR_OFF,
    "worker_timeout": _Reader(_seconds, _DURATION),
    "rank_timeout": _Reader(_seconds, _DURATION),
    "exact_resume": _ON_OR_OFF,
    "autosave": _Reader(_autosave, f"off, auto, {_DURATION}"),
    "auto_resume": _ON_OR_OFF,
    "run_id": _Reader(lambda text: text or None, "any text", keeps_case=True),
    "stop_timeout": _Reader(_seconds_or_off, f"off, {_DURATION}"),
    "stall_timeout": _Reader(_seconds_or_off, f"off, {_DURATION}"),
    "stop_signals": _Reader(_signals, "signals that a process can handle, such as USR2,XCPU"),
    "state_dir": _Reader(_local_directory, "the path of a local or mounted directory", keeps_case=True),
    "resume": _Reader(_run_to_resume, "new, or a run's id as `python -m lightning_graceful runs` shows it"),
}
_configured: dict[str, object] = {}


def configure(
    *,
    on_interrupt: OnInterrupt | None = None,
    checkpoint: bool | None = None,
    worker_timeout: Duration | None = None,
    rank_timeout: Duration | None = None,
    exact_resume: bool | None = None,
    autosave: Duration | None = None,
    auto_resume: bool | None = None,
    run_id: str | None = None,
    stop_timeout: Duration | None = None,
    stall_timeout: Duration | None = None,
    stop_signals: str | Sequence[int | str] | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    resume: str | None = None,
) -> None:
    """Change settings for later Trainer calls in this process. What is given here wins over the environment.

    A duration is a number of seconds, a ``timedelta``, or text such as ``"30s"`` or ``"10 min"``.

    Args:
        on_interrupt: What the call does after Ctrl+C's shutdown: ``"raise"`` KeyboardInterrupt, ``"return"``, or
            ``"exit"`` with status 1.
        checkpoint: Whether a stopped ``fit`` saves a checkpoint.
        worker_timeout: How long all DataLoader workers together get before they are killed.
        rank_timeout: How long ranks wait for each other after one fails.
        exact_resume: Whether ordinary checkpoints carry what an exact resume needs.
        autosave: ``"off"``, ``"auto"``, or the time between two autosaves.
        auto_resume: Whether a ``fit`` without ``ckpt_path`` continues this script's unfinished run.
        run_id: Names the run, in the place of the command line.
        stop_timeout: How long a stop may take to reach a safe point before it is forced, or ``"off"``.
        stall_timeout: How long a run may make no progress before it fails with ``StalledError``, or ``"off"``.
        stop_signals: More signals that act as SIGTERM does.
        state_dir: Where unfinished runs keep their records, and the state that ordinary checkpoints leave out.
        resume: The id of a run to continue, or a unique start of one. ``"new"`` starts afresh.

    Raises:
        SettingError: A value is not accepted. No setting is changed then.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    _configured.update({name: _read(name, value, _READERS[name]) for name, value in given.items()})


def current_settings() -> Settings:
    values = dict(_configured)
    for name, reader in _READERS.items():
        variable = _PREFIX + name.upper()
        if name not in values and os.environ.get(variable, "").strip():
            values[name] = _read(variable, os.environ[variable], reader)
    for variable in os.environ:
        if variable.upper().startswith(_PREFIX):
            _warn_if_unknown(variable)
    if values.get("auto_resume"):
        values.setdefault("autosave", "auto")
    return Settings._make((Settings._field_defaults | values).values())


def is_enabled() -> bool:
    return bool(_read("PL_GRACEFUL", os.environ.get("PL_GRACEFUL", "").strip() or "1", _ON_OR_OFF))


@cache
def _warn_if_unknown(variable: str) -> None:
    known = [_PREFIX + name.upper() for name in _READERS]
    if variable not in known:
        (nearest,) = difflib.get_close_matches(variable.upper(), known, n=1, cutoff=0)
        with suppress(UserWarning):  # warnings may have been turned into errors
            warnings.warn(f"lightning-graceful has no setting {variable}. Did you mean {nearest}?", stacklevel=1)


def _read(name: str, value: object, reader: _Reader) -> object:
    text = _as_text(value).strip()
    try:
        return reader.parse(text if reader.keeps_case else text.lower())
    except (KeyError, ValueError):
        raise SettingError(f"lightning-graceful: {name} is {value!r}, but it accepts {reader.accepts}.") from None


def _as_text(value: object) -> str:
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, signal.Signals):
        return value.name
    return ",".join(map(_as_text, value)) if isinstance(value, list | tuple | set | frozenset) else str(value)
