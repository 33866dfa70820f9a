"""The thread and the store keys by which ranks agree, and the sockets that it may touch."""

import select
import socket
import struct
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning_graceful import RankFailedError, configure
from lightning_graceful.base.torch_internals.collectives import release_collectives
from lightning_graceful.control.ranks.agreement import Agreement

from support.jobs import Fork, free_port, wait_for
from support.ranks import assert_stopped_together, finish, start_each
from support.training import Model, loader, make_trainer

pytestmark = pytest.mark.short


def test_ranks_whose_agents_have_counted_other_restarts_still_agree():
    faults = [[1, "on_before_backward", 3, "self SIGTERM"]]
    jobs = start_each(env=lambda rank: {"TORCHELASTIC_RESTART_COUNT": str(rank)}, faults=faults)
    ended = [finish(job) for job in jobs]
    assert assert_stopped_together(ended[-1], "SIGTERMException: 143") and [each.status for each in ended] == [143] * 2


def fit_with_failing_steps(count):
    step, calls = Agreement.step, []

    def failing(agreement):
        calls.append(None)
        if agreement.channel.rank == 1 and len(calls) <= count:
            raise OSError("too many open files")
        step(agreement)

    Agreement.step = failing
    trainer = make_trainer(strategy="ddp_fork", devices=2)
    trainer.fit(Model(), loader())
    return trainer


def test_an_error_in_the_thread_that_passes_fails_no_run():
    assert fit_with_failing_steps(3).state.finished


def test_one_that_stays_is_named_and_not_waited_for():
    configure(rank_timeout=1)
    with pytest.raises(RankFailedError, match=r"rank 1 failed: (.*too many open files|it has not answered)"):
        fit_with_failing_steps(10**9)


def connect_like_gloo():
    server = socket.create_server(("127.0.0.1", 0))
    ends = socket.create_connection(server.getsockname()), server.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            end.setsockopt(socket.SOL_SOCKET, option, struct.pack("2l", 1800, 0))
    return ends


def test_releasing_collectives_ends_every_gloo_group_and_no_other_connection():
    def rank(number, port):
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=number, world_size=2)
        groups = [dist.group.WORLD, dist.new_group()]
        dist.barrier()
        Path(f"ready-{number}").touch()
        if number == 0:
            wait_for(Path("ready-1").exists)
            sender, receiver = connect_like_gloo()
            with select.epoll() as loop:
                loop.register(receiver)
                release_collectives()
            sender.sendall(b"still open")
            assert receiver.recv(100) == b"still open"
        for group in groups:
            with pytest.raises(RuntimeError):
                dist.barrier(group)
        dist.distributed_c10d._get_default_store().set("the store", "works")
        Path(f"done-{number}").touch()
        wait_for(Path(f"done-{1 - number}").exists)

    port = free_port()
    for job in [Fork(rank, number, port) for number in range(2)]:
        job.result()
