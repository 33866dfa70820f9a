"""A place in Lightning or torch that we patch or rely on, and the check that it is still what we take it for."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import NamedTuple, NoReturn, cast

Lookup = Callable[[str], object]
Wrap = Callable[[NoReturn], object]
"""Takes the original function, and returns its replacement."""


class Mismatch(Exception):
    """This Lightning or torch is not one that a patch was written for."""


class Seam(NamedTuple):
    """``target`` is ``module:attribute``. Of a property, its getter counts.

    ``parameters`` names the leading parameters that we rely on, with ``_`` for one that we do not, and then, each
    after a dot, attributes that its code must still use. ``is_optional`` marks what some versions do not have.
    """

    target: str
    parameters: str = ""
    is_optional: bool = False

    def is_present(self, lookup: Lookup) -> bool:
        """Raises ``Mismatch`` for a target that we need and cannot use."""
        try:
            target = lookup(self.target)
        except (ImportError, AttributeError):
            if self.is_optional:
                return False
            raise Mismatch(f"{self.target} is missing") from None
        if self.parameters:
            self._check(inspect.unwrap(cast(FunctionType, getattr(target, "fget", target))))
        return True

    def _check(self, function: FunctionType) -> None:
        expected = [word for word in self.parameters.split() if word[0] != "."]
        found = list(inspect.signature(function).parameters)
        # Another library's wrapper may take `*args`, which passes ours on.
        if "args" not in found[: len(expected)] and not _starts_with(found, expected):
            raise Mismatch(f"{self.target} takes ({', '.join(found)})")
        # Nor do the attributes show in a wrapper's code.
        module = self.target.partition(":")[0].removeprefix("fabric")
        if inspect.isfunction(function) and module in function.__module__:
            for attribute in (word[1:] for word in self.parameters.split() if word[0] == "."):
                if attribute not in function.__code__.co_names:
                    raise Mismatch(f"{self.target} does not use {attribute}")

    def patch(self, lookup: Lookup, wrap: Wrap) -> None:
        module, _, attributes = self.target.partition(":")
        owner_path, _, name = attributes.rpartition(".")
        owner = lookup(f"{module}:{owner_path}")
        target = getattr(owner, name)
        original = getattr(target, "fget", target)
        replacement = wraps(original)(cast(Callable[[object], FunctionType], wrap)(original))
        setattr(owner, name, target.getter(replacement) if isinstance(target, property) else replacement)


def _starts_with(found: list[str], expected: list[str]) -> bool:
    return len(found) >= len(expected) and all(name in ("_", has) for name, has in zip(expected, found, strict=False))
