"""Tells the user's classes, whose attributes are state, from those of libraries."""

import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

T = TypeVar("T")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_users_packages: set[str] = set()


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """``cache``, in a form that the type checker accepts for classes."""
    return cast("Callable[[type], T]", cache(function))


@by_type
def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def count_as_users(packages: frozenset[str]) -> None:
    """A project behaves the same whether it is run from its folder or installed."""
    if packages != _users_packages:
        _users_packages.clear()
        _users_packages.update(packages)


def is_users(kind: type) -> bool:
    return _is_local(kind) or package_of(kind) in _users_packages


@by_type
def _is_local(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ == "__main__"
    return "site-packages" not in file and "dist-packages" not in file and not file.startswith(_STANDARD_LIBRARY)
