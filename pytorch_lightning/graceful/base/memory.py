"""How much more memory this process can take without being killed or swapped out."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .log import swallowing


@dataclass(frozen=True)
class _CgroupFiles:
    mount: str
    limits: tuple[str, ...]
    usage: str
    caches: tuple[str, ...]
    """The figures in ``memory.stat`` for cached files, which the kernel gives up when it has to."""


# By the controller's name in /proc/self/cgroup, which version 2 leaves empty.
_CGROUP_FILES = {
    "": _CgroupFiles(
        "sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
    "memory": _CgroupFiles(
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory(root: Path = Path("/")) -> int:
    """In bytes, by the machine and by each cgroup that the process is in. It is 0 where nothing says."""
    with swallowing("find out how much memory is available"):
        if sys.platform != "linux":
            import psutil

            return int(psutil.virtual_memory().available)
        return min([_figures(root / "proc/meminfo")["MemAvailable:"] * 1024, *_room_in_cgroups(root)])
    return 0


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            files, group = _CGROUP_FILES[controller], PurePosixPath(name.lstrip("/"))
            # SLURM limits a job's group above the task's, and a container sees its own group as the root.
            for directory in (root / files.mount / each for each in (group, *group.parents)):
                texts = [_text(directory / limit) for limit in files.limits]
                if limits := [int(text) for text in texts if text.isdigit()]:
                    stats = _figures(directory / "memory.stat")
                    cached = sum(stats.get(cache, 0) for cache in files.caches)
                    yield min(limits) - int(_text(directory / files.usage)) + cached


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines()) if len(words) > 1}


def _text(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
