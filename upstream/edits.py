"""Applies an ``edits.txt``, which unlike a diff holds only the new lines, and finds their places by name.

Each edit is a line ``@@ ACTION FILE NAME...`` and the text below it. Every name narrows the place down: to the class or
function of that name, or else to the one statement that mentions it (`a+b`: that mentions both).
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.ClassDef
Statement = ast.stmt | ast.ExceptHandler


class EditError(Exception):
    """An edit does not fit this version of Lightning."""


@dataclass(frozen=True)
class Edit:
    action: str
    path: str
    names: list[str]
    text: str

    def apply(self, source: str) -> str:
        if self.action == "append":
            return f"{source}\n{self.text}" if source else self.text
        if self.action == "changelog":
            heading = f"### {self.names[0]}\n"
            if heading not in source:
                raise EditError(f"{self.path} has no section {self.names[0]!r}")
            return source.replace(heading, f"{heading}\n{self.text}", 1)
        if self.action == "between":
            first, second = self.names
            found = re.search(rf"^( *){re.escape(first)}\n(?= *{re.escape(second)}$)", source, flags=re.MULTILINE)
            if not found:
                raise EditError(f"{self.path} has no line {first!r} before {second!r}")
            return source[: found.end()] + textwrap.indent(self.text, found[1]) + source[found.end() :]
        lines = source.splitlines(keepends=True)
        start, end, text = self._splice(self._place(ast.parse(source)), lines)
        return "".join([*lines[:start], text, *lines[end:]])

    def _place(self, node: ast.AST) -> Statement:
        for name in self.names:
            inside = [child for child in ast.walk(node) if isinstance(child, Statement) and child is not node]
            found = [child for child in inside if isinstance(child, Definition) and child.name == name]
            found = found or [child for child in inside if set(name.split("+")) <= set(_mentioned(child))]
            if isinstance(node, ast.Module):
                found = [child for child in found if child in node.body]
            if len(found) != 1:
                raise EditError(f"{self.path}: {name!r} of {' > '.join(self.names)} is in {len(found)} places, not one")
            node = found[0]
        return node

    def _splice(self, node: Statement, lines: list[str]) -> tuple[int, int, str]:
        """The range of lines to take out, and what to put there."""
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        end, margin = node.end_lineno, " " * node.col_offset
        text, inner = textwrap.indent(self.text, margin), textwrap.indent(self.text, margin + "    ")
        gap = ("\n" if margin else "\n\n") if isinstance(node, Definition) else ""
        match self.action:
            case "before":
                return start, start, text + gap
            case "after":
                return end, end, gap + text
            case "replace":
                return start, end, text
            case "wrap":
                return start, end, text + textwrap.indent("".join(lines[start:end]), "    ")
            case "begin":
                return (first := _body_start(node, lines)), first, inner
            case "cut":
                if (words := self.text.rstrip()) not in (old := "".join(lines[start:end])):
                    raise EditError(f"{self.path}: {' > '.join(self.names)} does not say {words!r}")
                return start, end, old.replace(words, "")
            case "import":
                names = sorted([*(alias.name for alias in node.names), *self.text.split()])
                return start, end, f"from {node.module} import {', '.join(names)}\n"
            case "header":
                return node.lineno - 1, node.body[0].lineno - 1, text
            case "parameter":
                return node.args.kwarg.lineno - 1, node.args.kwarg.lineno - 1, inner
            case "docstring":
                first, last = node.body[0].lineno - 1, node.body[0].end_lineno
                opened = "".join(lines[first:last]).rstrip().removesuffix('"""').rstrip()
                return first, last, f'{opened}\n\n{inner}\n{margin}    """\n'
        raise EditError(f"{self.path}: {self.action!r} is no action")


def parse(text: str) -> Iterator[Edit]:
    for block in re.split(r"^@@ ", text, flags=re.MULTILINE)[1:]:
        header, _, body = block.partition("\n")
        action, path, *names = header.split()
        yield Edit(action, path, names, body.rstrip() + "\n" if body.strip() else "")


def _body_start(definition: Definition, lines: list[str]) -> int:
    if ast.get_docstring(definition):
        return definition.body[0].end_lineno
    start = definition.body[0].lineno - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start


def _mentioned(node: ast.AST) -> Iterator[str]:
    """The names in a statement itself, without those of the statements that it holds."""
    for _, value in ast.iter_fields(node):
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, str):
                yield part
            elif isinstance(part, ast.AST) and not isinstance(part, Statement):
                yield from _mentioned(part)
