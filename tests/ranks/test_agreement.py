"""The agreement among simulated ranks, each with its own connection to a real store."""

import random
import signal
from datetime import timedelta

import pytest
from lightning_graceful.control.ranks.agreement import Agreement, Failure, SafePointIndex
from lightning_graceful.control.ranks.channel import Channel
from torch.distributed import TCPStore

pytestmark = pytest.mark.short


class Metered:
    def __init__(self, port):
        self.store = TCPStore("127.0.0.1", port, is_master=False, timeout=timedelta(seconds=30))
        self.requests = self.bytes = 0

    def request(self, operation):
        return operation(self)

    def __getattr__(self, name):
        def request(*args):
            result = getattr(self.store, name)(*args)
            self.requests += 1
            self.bytes += len(str(args)) + len(str(result))
            return result

        return request


def simulate(count, act, is_done):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [Metered(server.port) for _ in range(count)]
    ranks = [Agreement(Channel(store, "call", rank, count), 60) for rank, store in enumerate(stores)]
    chooser = random.Random(count)
    for rank in ranks:
        rank.move_to(SafePointIndex(chooser.randrange(100, 103)))
        rank.stop.try_to_pass(rank.position)
    for _ in range(4):
        for rank in chooser.sample(ranks, count):
            act(rank)
            rank.tell(*rank.heard())
            rank.step()
    assert all(map(is_done, ranks))
    return ranks, sum(store.requests for store in stores), sum(store.bytes for store in stores)


@pytest.mark.parametrize("signalled", ["one", "all"])
def test_the_load_of_a_stop_grows_no_faster_than_the_ranks(signalled):
    def act(rank):
        if signalled == "all" or rank.channel.rank == 3:
            rank.tell(int(signal.SIGINT), 1)

    load = {}
    for count in (16, 256):
        ranks, requests, size = simulate(count, act, lambda rank: rank.stop.decision)
        assert {rank.stop.decision for rank in ranks} == {(*max(rank.position for rank in ranks), 0, signal.SIGINT)}
        load[count] = requests / count, size / count
    print("requests and bytes per rank:", load)
    assert load[256][0] <= 1.25 * load[16][0] and load[256][1] <= 1.25 * load[16][1]


def test_the_load_of_a_failure_on_all_ranks_does_too():
    def act(rank):
        rank.move_to(SafePointIndex(5))
        rank.report_failure(Failure(rank.channel.rank, "ValueError: everywhere", "ValueError"))

    few, many = (simulate(count, act, lambda rank: rank.verdict)[1:] for count in (16, 256))
    assert many[0] <= 20 * few[0] and many[1] <= 20 * few[1]
