"""The process group's store, and a way out of collectives that can no longer complete."""

import os
import re
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ..log import swallowing

if TYPE_CHECKING:  # a torch can be built without them
    from torch._C._distributed_c10d import Store as Store


def group_store() -> "Store":
    """The default process group's store, without the prefixes that are wrapped around it."""
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def address_of(store: "Store") -> tuple[str, int] | None:
    from torch._C._distributed_c10d import TCPStore

    return (store.host, store.port) if isinstance(store, TCPStore) else None


def connect_to_store(address: tuple[str, int], connect_timeout: float, timeout: float) -> "Store":
    from torch._C._distributed_c10d import TCPStore

    # Only a server uses libuv, but a torch that is built without it refuses the default for a client too.
    store = TCPStore(*address, is_master=False, timeout=timedelta(seconds=connect_timeout), use_libuv=False)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def collectives_begun() -> int:
    """By this rank, on the default process group."""
    group = dist.group.WORLD
    return int(group._get_sequence_number_for_group()) if hasattr(group, "_get_sequence_number_for_group") else 0  # type: ignore[union-attr]


def release_collectives() -> None:
    """Every collective, running or still to come, fails from now on. Safe to call from any thread."""
    with swallowing("abort NCCL's collectives"):  # `rank_timeout` is behind this
        _abort_nccl()
    if sys.platform != "linux":
        return
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[eventpoll]":
                _shut_down_if_gloo(Path("/proc/self/fdinfo", name).read_text())


def _abort_nccl() -> None:
    """Not ``_abort_process_group``, which also forgets the groups: Lightning's ``reduce`` and ``barrier`` would then
    return this rank's own values as if they were everybody's."""
    groups = [group for group in dist.distributed_c10d._world.pg_names if "nccl" in dist.get_backend(group)]
    if not groups:
        return
    backend = groups[0]._get_backend(torch.device("cuda"))
    # As one NCCL group call, or the communicators' aborts could wait for each other.
    backend._group_start()  # type: ignore[attr-defined]
    try:
        for group in reversed(groups):
            group.abort()
    finally:
        backend._group_end()  # type: ignore[attr-defined]


def _shut_down_if_gloo(epoll_info: str) -> None:
    """gloo has no abort, but it gives up at once on a connection that is shut down.

    Each of its groups watches its connections with an epoll set of its own. Such a set has one listening socket, and
    connections on which the kernel keeps the group's timeout. No event loop has a use for that.
    """
    watched = []
    try:
        for descriptor in map(int, re.findall(r"^tfd:\s*(\d+)", epoll_info, re.MULTILINE)):
            # Not a duplicate: closing one would drop the process's POSIX locks on a file. With this flag Python leaves
            # the socket's blocking mode alone, whatever `socket.setdefaulttimeout` says.
            with suppress(OSError):
                watched.append(socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor))
        connections = [each for each in watched if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
        if len(watched) == len(connections) + 1 and all(map(_has_kernel_timeouts, connections)):
            for connection in connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
    finally:
        for each in watched:
            each.detach()


def _has_kernel_timeouts(connection: socket.socket) -> bool:
    receive, send = (connection.getsockopt(socket.SOL_SOCKET, o, 16) for o in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO))
    return any(receive) and receive == send
