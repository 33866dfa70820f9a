"""Makes teardown errors show in the traceback of the original exception, which stays the one that is raised."""

from collections.abc import Iterator
from contextlib import contextmanager


class TeardownError(Exception):
    """A shutdown step failed. Its ``__cause__`` is what the step raised. It is only chained, never raised."""

    def __init__(self, step: str) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"shutdown step '{self.step}' failed; the run was already ending with the exception printed last"


@contextmanager
def chain_kept(original: BaseException) -> Iterator[None]:
    """Undo what Python does to ``original`` and its chain when a hook raises one of them again."""
    kept = [
        (link, link.__cause__, link.__context__, link.__suppress_context__, link.__traceback__)
        for link in _reachable(original).values()
    ]
    try:
        yield
    finally:
        for link, cause, context, suppress, traceback in kept:
            link.__cause__, link.__context__, link.__traceback__ = cause, context, traceback
            link.__suppress_context__ = suppress


def attach(original: BaseException, step: str, error: BaseException) -> None:
    """Hang ``error`` at the far end of the chain that Python prints for ``original``."""
    taken = _reachable(original)
    failure = TeardownError(step)
    if id(error) not in taken:
        failure.__cause__ = error
        _cut_links(failure, set(taken))
    tail, seen = original, {id(original)}
    while (earlier := _printed_before(tail)) is not None and id(earlier) not in seen:
        tail = earlier
        seen.add(id(tail))
    if tail.__suppress_context__:
        tail.__cause__ = failure
    else:
        tail.__context__ = failure


def _printed_before(error: BaseException) -> BaseException | None:
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__
    return error.__context__


def _reachable(error: BaseException) -> dict[int, BaseException]:
    # By id, because an exception class may define equality or be unhashable.
    found: dict[int, BaseException] = {}
    waiting: list[BaseException | None] = [error]
    while waiting:
        link = waiting.pop()
        if link is not None and id(link) not in found:
            found[id(link)] = link
            waiting += [link.__cause__, link.__context__]
    return found


def _cut_links(error: BaseException, upstream: set[int]) -> None:
    """Cut each link that leads from ``error``'s chain back into ``upstream``, since it would close a cycle."""
    done: set[int] = set()
    path = [error]
    while path:
        link = path[-1]
        upstream.add(id(link))
        if id(link.__cause__) in upstream:
            link.__cause__ = None
        if id(link.__context__) in upstream:
            link.__context__ = None
        unvisited = [e for e in (link.__cause__, link.__context__) if e is not None and id(e) not in done]
        if unvisited:
            path.append(unvisited[0])
        else:
            upstream.remove(id(link))
            done.add(id(path.pop()))
