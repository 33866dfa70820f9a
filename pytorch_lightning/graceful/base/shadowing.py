"""Replaces a method on one object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """If someone else has replaced it in the meantime, theirs stays."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        if attributes.get(name) is replacement:
            del attributes[name]
            attributes.update(earlier)
