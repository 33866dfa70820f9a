"""Names what is being written beside its target, and clears away what killed runs have left of that."""

import os
import re
import shutil
import socket
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# Where no lock tells whether the writer lives, it counts as dead after this long without a write.
ABANDONED_SECONDS = 3600
STAGED_NAME = re.compile(r"\.([0-9a-f]{8}-)?[0-9a-f]{32}\.partial")


def staged_name() -> str:
    """It has nothing of the target's name, which Lightning's searches for ``last*`` and ``hpc_ckpt_*`` would match."""
    return f".{_kernel()}-{uuid.uuid4().hex}.partial"


@cache
def _kernel() -> str:
    """Some network file systems keep locks within one kernel. Containers share theirs."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if os.access(boot, os.R_OK) else socket.gethostname().encode()):08x}"


@contextmanager
def claimed(staged: Path) -> Iterator[None]:
    """Shows that ``staged`` has a living writer, which must not have written yet. Removes what is left of it after."""
    try:
        with ExitStack() as held:
            with suppress(OSError):
                _lock(held, staged, os.O_RDONLY if staged.is_dir() else os.O_WRONLY, is_writer=True)
            yield
    finally:
        _remove(staged)


def clear_abandoned(directory: Path) -> None:
    with suppress(OSError):
        for name in filter(STAGED_NAME.fullmatch, os.listdir(directory)):
            with suppress(OSError):
                if _is_abandoned(directory / name):
                    _remove(directory / name)


def _is_abandoned(staged: Path) -> bool:
    files = [path.stat() for path in (staged.rglob("*") if staged.is_dir() else [staged])]
    is_old = time.time() - max(file.st_mtime for file in [staged.stat(), *files]) > ABANDONED_SECONDS
    # An empty one may be about to be locked.
    if not is_old and not (staged.name.startswith(f".{_kernel()}-") and any(file.st_size for file in files)):
        return False
    try:
        with ExitStack() as held:
            _lock(held, staged, os.O_RDONLY, is_writer=False)
    except BlockingIOError:
        return False
    except OSError:
        return is_old
    return True


def _lock(held: ExitStack, path: Path, flags: int, is_writer: bool) -> None:
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    descriptor = os.open(path, flags)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, (fcntl.LOCK_EX if is_writer else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove(staged: Path) -> None:
    shutil.rmtree(staged, ignore_errors=True)
    with suppress(OSError):
        staged.unlink()


def sync(path: Path) -> None:
    """As far as the system allows: Windows cannot sync a directory, and some network file systems cannot either."""
    with suppress(OSError), ExitStack() as held:
        descriptor = os.open(path, os.O_RDONLY)
        held.callback(os.close, descriptor)
        os.fsync(descriptor)
