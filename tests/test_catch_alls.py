"""Nothing is swallowed without a trace: each handler that catches everything raises again, or tells the debug log."""

import ast

import pytest

from support.jobs import ROOT

SOURCE = ROOT / "pytorch_lightning/graceful"
EVERYTHING = {"Exception", "BaseException"}
LOGGING = {"note_swallowed", "debug"}


def names_in(*nodes):
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def is_silent(node):
    match node:
        case ast.Call(func=ast.Name(id="suppress") | ast.Attribute(attr="suppress"), args=kinds):
            return bool(names_in(*kinds) & EVERYTHING)
        case ast.ExceptHandler(type=kind, body=body) if kind is None or names_in(kind) & EVERYTHING:
            return not isinstance(body[-1], ast.Raise) and not names_in(*body) & LOGGING
    return False


def silent_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_silent(node)]


def test_each_catch_all_goes_through_the_debug_log():
    files = list(SOURCE.rglob("*.py"))
    assert files and not [f"{file}:{line}" for file in files for line in silent_lines(file.read_text())]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("with suppress(OSError, Exception): f()", [1]),
        ("try: f()\nexcept: pass", [2]),
        ("try: f()\nexcept BaseException:\n if x: raise", [2]),
        ("try: f()\nexcept Exception as error: note_swallowed(error, 'f')", []),
        ("try: f()\nexcept Exception: g(); raise", []),
        ("with suppress(OSError): f()", []),
    ],
)
def test_each_way_to_swallow_is_seen(source, expected):
    assert silent_lines(source) == expected
