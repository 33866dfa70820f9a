"""Releases this rank, and its peers, from collectives that can no longer complete."""

import os
import socket
import sys
from contextlib import suppress

import torch.distributed as dist


def release_collectives(store_port: int | None) -> None:
    """Every collective, running or still to come, fails from now on. Safe to call from any thread."""
    if sys.platform == "linux":
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                _shut_down_if_gloo(int(name), store_port)
    abort = getattr(dist.distributed_c10d, "_abort_process_group", None)
    if abort is not None and dist.is_initialized() and "nccl" in str(dist.get_backend()):
        with suppress(Exception):  # the deadline is behind this
            abort()


def _shut_down_if_gloo(descriptor: int, store_port: int | None) -> None:
    """gloo has no abort, but it gives up at once on a connection that is shut down."""
    # Not a duplicate: closing one would drop the process's POSIX locks on a file.
    if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
        return
    # With this flag Python leaves the socket's blocking mode alone, whatever `socket.setdefaulttimeout` says.
    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        if connection.family in (socket.AF_INET, socket.AF_INET6) and _is_gloo(connection, store_port):
            connection.shutdown(socket.SHUT_RDWR)
    finally:
        connection.detach()


def _is_gloo(connection: socket.socket, store_port: int | None) -> bool:
    """gloo sets the group's timeout on both directions in the kernel. Python's sockets and ZeroMQ's set none."""
    receive, send = (connection.getsockopt(socket.SOL_SOCKET, o, 16) for o in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO))
    ports = (connection.getsockname()[1], connection.getpeername()[1])
    is_prompt = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    return any(receive) and receive == send and bool(is_prompt) and store_port not in ports
