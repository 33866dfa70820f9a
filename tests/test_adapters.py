"""A new Lightning or torch must mean reading two folders, so no other source may use their private names."""

import ast
import re

import pytest

from support.jobs import ROOT

SOURCE = ROOT / "pytorch_lightning/graceful"
ADAPTERS = {"internals", "torch_internals"}
# Python documents these, and the last is a part of the pickle format.
PUBLIC = {
    "_replace",
    "_make",
    "_asdict",
    "_fields",
    "_field_defaults",
    "_exit",
    "_getframe",
    "_current_frames",
    "_codecs",
}
# They lead into Lightning's private classes.
LOOPS = {"fit_loop", "epoch_loop", "val_loop", "batch_progress", "epoch_progress", "batch_trackers", "epoch_trackers"}


def names_in(node):
    match node:
        case ast.Attribute(attr=name):
            return [name]
        case ast.ImportFrom(module=module, names=names):
            return [*(module or "").split("."), *(each.name for each in names)]
        case ast.Import(names=names):
            return [part for each in names for part in each.name.split(".")]
        case ast.Constant(value=str(text)) if re.fullmatch(r"\w+|.*:[\w.]+", text):  # for getattr, or a seam
            return re.split("[.:]", text)
    return []


def defined_by(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return name
    return None


def foreign_private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    used = {name for node in nodes for name in names_in(node)}
    private = {name for name in used if re.match("_(?!graceful)[A-Za-z]", name)}
    return (private - PUBLIC - set(map(defined_by, nodes))) | (used & LOOPS)


def test_private_names_are_used_only_in_the_adapters():
    files = [file for file in SOURCE.rglob("*.py") if ADAPTERS.isdisjoint(file.relative_to(SOURCE).parts)]
    found = {file.name: names for file in files if (names := foreign_private_names(file.read_text()))}
    assert files and not found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("trainer._signal_connector.teardown()", {"_signal_connector"}),
        ("self._trainer._teardown(); self._trainer = 0", {"_teardown"}),
        ("vars(process)['_popen']", {"_popen"}),
        ("from torch.utils.data._utils.worker import _ResumeIteration", {"_utils", "_ResumeIteration"}),
        ("Seam('.trainer.call:_call_teardown_hook')", {"_call_teardown_hook"}),
        ("trainer.fit_loop.restarting", {"fit_loop"}),
        ("os._exit(settings._replace().__class__)", set()),
    ],
)
def test_each_way_to_use_one_is_seen(source, expected):
    assert foreign_private_names(source) == expected
