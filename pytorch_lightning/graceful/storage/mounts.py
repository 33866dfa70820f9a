"""Finds out what a mounted file system can do, before anything is written that it could not take back."""

import errno
import os
import uuid
from functools import cache
from pathlib import Path

from ..base.log import debug, swallowing

UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
_WITHOUT_RENAME = ("mountpoint-s3",)
_refusing_devices: set[int] = set()


def can_rename(directory: Path) -> bool:
    """Whether files in ``directory`` can be renamed, as far as that shows without making one."""
    device = directory.stat().st_dev
    if device in _refusing_devices or _source_of(device) in _WITHOUT_RENAME:
        return False
    missing = directory / f".{uuid.uuid4().hex}"
    try:
        os.rename(missing, f"{missing}-renamed")
    except OSError as error:
        return error.errno not in UNSUPPORTED
    return True


def note_refused_rename(directory: Path, error: OSError) -> None:
    debug(f"A rename in {directory} was refused.", error)
    if error.errno in UNSUPPORTED:
        _refusing_devices.add(directory.stat().st_dev)


@cache
def _source_of(device: int) -> str:
    """What Linux's mount table gives as the source. FUSE answers for a missing name without asking its driver."""
    table = Path("/proc/self/mountinfo")
    with swallowing("read the mount table"):
        if table.exists():
            for line in table.read_text(errors="replace").splitlines():
                if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                    return line.partition(" - ")[2].split()[1]
    return ""
