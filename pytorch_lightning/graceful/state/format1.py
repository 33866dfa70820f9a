"""Reads the stop checkpoints of version 0.1.0."""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from .changes import PARTIAL, Change, Changes, Detail, Kind
from .component import Place
from .data.loaders import LoaderState, Shape
from .data.passes import NEW_POOL, OwnState, PassState, PoolState
from .format2 import stored_value
from .generators import GeneratorState
from .snapshot import Snapshot
from .values import Unstorable, dumps, tensor_bytes

Fields = dict[str, object]
_FRAME = struct.Struct("<HI")


def read(entry: Mapping[str, object], rank: int) -> tuple[Snapshot, int]:
    ranks = cast("list[Fields]", _decoded(entry["ranks"]))
    if zlib.crc32(b"".join(_pieces(ranks))) != entry["checksum"]:
        raise ValueError("checksum")
    saved = ranks[rank % len(ranks)]
    model, metrics, data = (cast("Fields", saved[name]) for name in ("model", "metrics", "data"))
    generators = _generators(saved["random"])
    attributes = {path: each for path, each in generators.items() if each.kind is not Kind.GLOBAL}
    for name, fields in cast("dict[str, Fields]", metrics["torchmetrics"]).items():
        attributes |= {
            ("model", *name.split("."), key): stored_value(dumps(each), Detail.FULL) for key, each in fields.items()
        }
    parts: Fields = {
        "loops": {
            name: saved[name] for name in ("should_stop", "global_seed", "accumulate_grad_batches", "validation")
        },
        "checkpoint callbacks": saved["checkpointers"],
        "data": _data(data),
        "modes": {name: model[name] for name in ("training", "requires_grad")},
        "attributes": {"changes": attributes, "starts": {}, "generator_starts": None, "device": None, "sampled": []},
        "gradients": model["gradients"],
        "gradient order": model["gradient_order"],
        "logged values": {"connector": metrics["connector"], "training": saved["logged"]},
        "random generators": {
            "states": {path[1]: each.state for path, each in generators.items() if each.kind is Kind.GLOBAL},
            "starts": None,
        },
    }
    return Snapshot(cast("Place", saved["place"]), parts, cast("list[str]", saved["notes"])), len(ranks)


def _data(data: Fields) -> Fields:
    position = {name: data[name] for name in ("used", "fetched", "started_over")} if "used" in data else None
    state: Fields = {"position": position, "epoch_length": None}
    for name, reloaded in zip(("train", "validation"), cast("list[float]", data["reloaded"]), strict=True):
        loaders = [_loader(each) for each in cast("list[Fields]", data[name])]
        build = {"epoch": int(max(reloaded, 0)), "changes": {}} if loaders else None
        state[name] = {"loaders": loaders, "build": build, "reloaded": reloaded}
    return state


def _loader(saved: Fields) -> LoaderState:
    return LoaderState(
        shape=cast("Shape", saved["shape"]),
        contents={},
        generator_starts=None,
        sampled=[],
        changes=_generators(saved["generators"]),
        in_use=[],
        current=_pass(cast("Fields", saved["pass"])) if "pass" in saved else None,
        served=cast("int", saved.get("served", 0)),
        workers=_workers(cast("Fields", saved["persistent"])) if saved.get("persistent") else NEW_POOL,
        own_state=_own_state(saved),
    )


def _pass(saved: Fields) -> PassState:
    return PassState(
        origin=_generators(saved["origin"]),
        first_fetch=_generators(saved["first_fetch"]) if saved["first_fetch"] else None,
        fetch_states=[_generators(each) for each in cast("list[bytes]", saved["marks"])],
        fetched=cast("int", saved["fetched"]),
        ahead=cast("int", saved["ahead"]),
        is_exhausted=False,
        checks={},
        workers_at_start=_workers(saved),
        workers=_workers(saved),
        own_state=_own_state(saved),
        held=dumps(saved.get("held", [])),
    )


def _workers(saved: Fields) -> PoolState:
    states = cast("list[bytes | None]", saved.get("workers", []))
    return PoolState(
        base_seed=cast("int | None", saved.get("base_seed")),
        states=[None if state is None else _generators(state, "data.dataset") for state in states] or None,
        are_reused=bool(saved["reuses_workers"]),
    )


def _own_state(saved: Fields) -> OwnState:
    with suppress(Unstorable):
        return dumps(saved["own_state"]) if "own_state" in saved else None
    return "in the file"


def _generators(framed: object, data_root: str = "data") -> Changes:
    """Each has the sizes of its name and its state, a name such as ``data.sampler.generator:torch``, and the state."""
    changes = dict(PARTIAL)  # that version saved few attributes
    rest = cast("bytes", framed)
    while rest:
        name_size, state_size = _FRAME.unpack_from(rest)
        start = _FRAME.size + name_size
        name, state, rest = (
            rest[_FRAME.size : start].decode(),
            rest[start : start + state_size],
            rest[start + state_size :],
        )
        where, _, kind = (data_root + name[4:] if name.startswith("data.") else name).partition(":")
        path = tuple(int(key) if key.isdigit() else key for key in where.split("."))
        if len(path) == 1:
            changes["", name] = Change(Kind.GLOBAL, _generator(name, state)[1])
        elif state:
            changes[path] = Change(Kind.GENERATOR, _generator(kind, state)) if kind else Change(Kind.NUMBER, int(state))
    return changes


def _generator(kind: str, state: bytes) -> GeneratorState:
    if kind == "python":
        *words, gauss = struct.unpack("<625Id", state)
        return (kind, (3, tuple(words), None if math.isnan(gauss) else gauss))
    if kind not in ("numpy", "Generator", "RandomState"):
        return ("torch:cuda" if len(state) <= 16 else "torch:cpu", state)
    text, _, key = state.partition(b"\n")
    fields = json.loads(text)
    if key:
        fields["state"]["key"] = np.frombuffer(key, "<u4")
    return (f"numpy:{fields['bit_generator']}" if kind == "Generator" else "RandomState", dumps(fields))


def _decoded(value: object) -> object:
    if type(value) is not dict:
        return apply_to_collection(value, dict, lambda each: _decoded(each) if type(each) is dict else each)
    if isinstance(value.get("__bytes__"), torch.Tensor):
        return tensor_bytes(value["__bytes__"])
    return {key: _decoded(item) for key, item in value.items()}


def _pieces(value: object) -> Iterator[bytes]:
    """What that version's checksum went over."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta):
            yield tensor_bytes(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield b"" if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        yield b"["
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{value!a},".encode() if type(value) in (type(None), bool, int, float, str) else b"?"
