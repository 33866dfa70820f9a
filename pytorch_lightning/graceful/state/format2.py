"""Reads the state in the checkpoints of version 0.2.0. It does not say how the script had started any value."""

from collections.abc import Mapping
from typing import cast

from .changes import UNKNOWN, Change, Changes, Detail, Digest, Form, Kind, Leaf, Path, Signature
from .objects.signatures import digest_of, is_single
from .values import Unstorable, is_derived, loads

Fields = dict[str, object]
_Entry = tuple[str, object]


def upgrade(parts: Mapping[str, object]) -> Fields:
    upgraded = dict(parts)
    if "attributes" in parts:
        changes = _changes(cast("Fields", parts["attributes"])["changes"], Detail.FULL)
        upgraded["attributes"] = {
            "changes": changes,
            "starts": {},
            "generator_starts": None,
            "device": None,
            "sampled": [],
        }
    if "random generators" in parts:
        upgraded["random generators"] = {"states": parts["random generators"], "starts": None}
    if "data" in parts:
        data = cast("Fields", parts["data"])
        stages = {name: _stage(cast("Fields", data[name])) for name in ("train", "validation")}
        upgraded["data"] = {**stages, "position": data["position"], "epoch_length": data["epoch_length"]}
    return upgraded


def _stage(stage: Fields) -> Fields:
    build = cast("Fields | None", stage["build"])
    return {
        "loaders": [_loader(each) for each in cast("list[Fields]", stage["loaders"])],
        "build": build and {"epoch": build["epoch"], "changes": _changes(build["belongings"], Detail.FULL)},
        "reloaded": stage["reloaded"],
    }


def _loader(saved: Fields) -> Fields:
    loader = {name: saved[name] for name in ("shape", "in_use", "served", "own_state")}
    contents = cast("dict[Path, int]", saved["contents"])
    return loader | {
        "contents": {
            path: Leaf(Form.VALUE, None, Digest(each, None, 0, Detail.DATA)) for path, each in contents.items()
        },
        "generator_starts": None,
        "sampled": [],
        "changes": _changes(saved["belongings"], Detail.DATA),
        "current": saved["current"] and _pass(cast("Fields", saved["current"])),
        "workers": _pool(saved["workers"]),
    }


def _pass(saved: Fields) -> Fields:
    return {name: value for name, value in saved.items() if name != "marks"} | {
        "origin": _changes(saved["origin"], Detail.DATA),
        "first_fetch": saved["first_fetch"] and _changes(saved["first_fetch"], Detail.DATA),
        "fetch_states": [_changes(each, Detail.DATA) for each in cast("list[object]", saved["marks"])],
        "workers_at_start": _pool(saved["workers_at_start"]),
        "workers": _pool(saved["workers"]),
    }


def _pool(saved: object) -> Fields:
    pool = cast("Fields", saved)
    states = cast("list[object] | None", pool["states"])
    return pool | {"states": states and [None if each is None else _changes(each, Detail.DATA) for each in states]}


def _changes(entries: object, detail: Detail) -> Changes:
    return {path: _change(entry, detail) for path, entry in cast("dict[Path, _Entry]", entries).items()}


def _change(entry: _Entry, detail: Detail) -> Change:
    name, content = entry
    pair = cast("tuple[object, object]", content)
    if name in ("value", "mutated"):
        data, kept = pair if name == "mutated" else (content, {})
        return stored_value(cast("bytes", data), detail)._replace(kept=cast("dict[Path, bool]", kept))
    if name in ("lost", "unsaved"):
        return Change(Kind(name), signature=_signature(pair[0], detail), reason=str(pair[1]))
    if name == "object":
        return Change(Kind.OBJECT if pair[1] else Kind.LIBRARY_OBJECT, signature=_signature(pair[0], detail))
    if name == "rewind":
        earlier = None if pair[1] is None else _change(cast("_Entry", pair[1]), detail)
        return Change(Kind.REWIND, earlier, _signature(pair[0], detail))
    if name in ("flag", "unchanged"):
        return Change(Kind(name), signature=_signature(content if name == "flag" else (content, 0), detail))
    if name == "note":
        return Change(Kind.NOTE, reason=str(content))
    return Change(Kind.MAYBE_CLOCK) if name == "clock" else Change(Kind(name), content)


def stored_value(data: bytes, detail: Detail) -> Change:
    try:
        value = loads(data)
    except Unstorable:  # restoring it names the class that is missing
        return Change(Kind.VALUE, data, UNKNOWN)
    kind = Kind.SINGLE if is_single(value) else Kind.RESULT if is_derived(value) else Kind.VALUE
    return Change(kind, data, digest_of(value, detail))


def _signature(old: object, detail: Detail) -> Signature:
    if isinstance(old, tuple):
        return Digest(old[0], None, old[1], detail)
    return digest_of(old, detail) if isinstance(old, str) and old != "nan" else cast("Signature", old)
