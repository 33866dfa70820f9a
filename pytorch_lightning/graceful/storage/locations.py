"""Paths and URLs of checkpoints: comparing them, and listing a directory."""

import itertools
import os
import posixpath
import re

from fsspec.core import url_to_fs

OUR_NAME = re.compile(r"(interrupted|autosave)-epoch=\d+-step=\d+(-v\d+)?\.ckpt")
REQUEUE_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def canonical(location: str) -> str:
    """The same text for each way to spell it."""
    if is_url(location):
        fs, path = url_to_fs(location)
        return str(fs.unstrip_protocol(path.rstrip("/")))
    return os.path.realpath(os.path.expanduser(location.removeprefix("file://")))


def is_same_place(one: str, other: str) -> bool:
    return canonical(one) == canonical(other)


def exists(location: str) -> bool:
    fs, path = url_to_fs(location)
    fs.invalidate_cache(path)
    return bool(fs.exists(path))


def names_in(directory: str, depth: int = 1) -> frozenset[str]:
    """Relative to the directory, which need not exist."""
    if depth == 1 and "://" not in directory:  # fsspec would ask for each file's details
        try:
            return frozenset(os.listdir(directory))
        except (FileNotFoundError, NotADirectoryError):
            return frozenset()
    fs, root = url_to_fs(directory)
    fs.invalidate_cache(root)
    found = fs.find(root, maxdepth=depth, withdirs=True) if fs.exists(root) else []
    return frozenset(posixpath.relpath(path, root) for path in found)


def is_requeue_file(path: str) -> bool:
    return bool(REQUEUE_NAME.fullmatch(os.path.basename(path)))


def is_own_file(path: str) -> bool:
    """Whether this package alone has written it, and no user has renamed it to keep it."""
    return bool(OUR_NAME.fullmatch(os.path.basename(path))) or is_requeue_file(path)


def free_path(directory: str, prefix: str, epoch: int, step: int) -> str:
    suffixes = itertools.chain([""], (f"-v{version}" for version in itertools.count(1)))
    paths = (os.path.join(directory, f"{prefix}-epoch={epoch}-step={step}{suffix}.ckpt") for suffix in suffixes)
    return next(path for path in paths if not exists(path))
