"""Nothing that goes wrong with the store, and no rank that is merely busy, fails a job that stock finishes."""

import ctypes
import itertools
import os
import random
import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch.distributed as dist
from lightning_graceful import configure
from lightning_graceful.base.errors import FailedElsewhereError
from lightning_graceful.control.ranks import connection
from lightning_graceful.control.ranks.channel import Channel, Notice
from lightning_graceful.control.run import current_run
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import Fork
from support.training import At, Model, loader, make_trainer, weights

pytestmark = pytest.mark.short
TWO_RANKS = {"strategy": "ddp_fork", "devices": 2}


class Flaky:
    """A store whose requests fail where ``fault(name)`` says so: "before" they arrive, or "after"."""

    def __init__(self, store, fault):
        self.store, self.fault = store, fault

    def __getattr__(self, name):
        def request(*args):
            if (when := self.fault(name, *args)) == "before":
                raise OSError("the request was lost")
            result = getattr(self.store, name)(*args)
            if when == "after":
                raise OSError("the answer was lost")
            return result

        return request


def break_store(fault):
    connect = connection.connect_to_store

    def connect_flakily(*args):
        if fault("connect"):
            raise OSError("no connection")
        return Flaky(connect(*args), fault)

    connection.connect_to_store = connect_flakily


def fit(directory):
    pl.seed_everything(0)
    configure(autosave="0.001ms")
    model = Model()
    make_trainer(ModelCheckpoint(directory, save_last=True), **TWO_RANKS).fit(model, loader(16))
    return weights(model), sorted(os.listdir(directory))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_run_ends_as_stocks_when_each_request_in_turn_fails(when):
    def faulty():
        """Each request fails once, at its first attempt."""
        failed = set()

        def fault(name, *args):
            is_new = (request := (name, args[:1])) not in failed
            failed.add(request)
            return is_new and when

        break_store(fault)
        return fit("faulty")

    assert Fork(faulty).result() == Fork(fit, "stock", env={"PL_GRACEFUL": "0"}).result()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 12))])
def test_or_when_requests_fail_at_random(seed):
    def faulty():
        chooser = random.Random(seed)
        break_store(lambda *_: chooser.random() < 0.15 and chooser.choice(["before", "after"]))
        return fit("faulty")

    assert Fork(faulty).result() == Fork(fit, "stock", env={"PL_GRACEFUL": "0"}).result()


def test_a_request_that_arrives_twice_counts_once():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=5))
    answers = itertools.cycle(["after", None])
    break_store(lambda name, *_: name != "connect" and next(answers))
    line = connection.Connection(server, 5)
    ranks = [Channel(line, "call", rank, 3) for rank in range(3)]
    assert [(rank.vote("topic"), rank.turnout("topic")) for rank in ranks] == [(False, 1), (False, 2), (True, 3)]
    assert [rank.claim(Notice.VERDICT) for rank in ranks] == [True, False, False]


def test_a_reset_connection_fails_no_job():
    def reset():
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError), socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as own:
                if own.getpeername()[1:2] == (int(os.environ["MASTER_PORT"]),):
                    own.shutdown(socket.SHUT_RDWR)
                    Path("reset").touch()

    trainer = make_trainer(At("on_train_batch_end", reset, nth=2), **TWO_RANKS)
    trainer.fit(Model(), loader())
    assert trainer.state.finished and Path("reset").exists()


@pytest.mark.heavy
def test_a_rank_that_holds_the_gil_is_waited_for():
    configure(rank_timeout=1)
    hold = At("on_fit_end", lambda: dist.get_rank() == 0 and ctypes.PyDLL(None).sleep(6))
    trainer = make_trainer(hold, **TWO_RANKS)
    trainer.fit(Model(), loader())
    assert trainer.state.finished


def test_ranks_collect_large_payloads_and_fail_together():
    def work():
        peers, rank = current_run().peers, dist.get_rank()
        store = dist.distributed_c10d._get_default_store()
        assert peers.collect(b"x" * 9_000_000 * rank) == ([] if rank else [b"", b"x" * 9_000_000])
        dist.barrier()
        assert not any("collection" in key for key in getattr(store, "list_keys", list)())
        with pytest.raises(ZeroDivisionError if rank else FailedElsewhereError, match="division by zero"):
            peers.together(lambda: 1 / (1 - rank))

    make_trainer(At("on_train_start", work), **TWO_RANKS).fit(Model(), loader())


def test_the_time_is_up_on_all_ranks_or_on_none():
    class Skewed(pl.callbacks.Timer):
        def time_elapsed(self, *_):
            return 100 * (dist.get_rank() == 1 or Path("late").exists())

    def note():
        Path(f"up-{dist.get_rank()}").write_text(str(current_run().host.is_time_up))

    for expected in ("False", "True"):
        make_trainer(Skewed({"seconds": 50}), At("on_fit_end", note), **TWO_RANKS).fit(Model(), loader())
        assert [path.read_text() for path in Path().glob("up-*")] == [expected] * 2
        Path("late").touch()
