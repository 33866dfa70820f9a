import os
import pickle
import random
from collections import Counter, OrderedDict, UserDict, defaultdict, deque

import numpy as np
import pytest
import torch
from lightning_graceful.state import generators
from lightning_graceful.state.values import Unstorable, dumps, loads

pytestmark = pytest.mark.short


class Batch(UserDict):
    pass


def test_plain_values_come_back_as_they_were():
    containers = [{1, 2}, (1j, b"x"), Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1], 3)]
    for value in [*containers, Batch(x=[1]), np.float32(2), float("inf")]:
        back = loads(dumps(value))
        assert back == value and type(back) is type(value)
    for tensor in (torch.ones(0, 2), torch.tensor(True), torch.arange(6.0).bfloat16().reshape(2, 3).T):
        torch.testing.assert_close(loads(dumps(tensor)), tensor, rtol=0, atol=0)
    np.testing.assert_array_equal(loads(dumps(np.eye(3)[::2])), np.eye(3)[::2], strict=True)


@pytest.mark.parametrize("value", [object(), os.getcwd, torch.nn.Parameter(torch.ones(1)), [bytes(2000)]])
def test_others_are_refused(value):
    with pytest.raises(Unstorable):
        dumps(value, limit=1000)


def test_stored_bytes_cannot_name_code():
    with pytest.raises(KeyError):
        loads(pickle.dumps(os.getcwd))


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda each: each.gauss(0, 1)),
        (torch.Generator(), lambda each: torch.randn(1, generator=each).item()),
        (np.random.RandomState(1), lambda each: each.normal()),
        (np.random.Generator(np.random.Philox(2)), lambda each: each.normal()),
    ],
)
def test_a_generator_is_made_again_with_its_spare_gaussian(generator, draw):
    for _ in range(3):
        kind, state = loads(dumps(generators.state_of(generator)))
        generators.set_state(twin := generators.make(kind), state)
        assert draw(twin) == draw(generator)


def test_an_accelerators_generator_is_saved():
    """There may be no GPU, so its generator is played by one on the CPU."""
    stand_in, device = torch.Generator(), torch.device("cuda", 1)
    torch.cuda.get_rng_state = lambda where: where == device and stand_in.get_state()
    torch.cuda.set_rng_state = lambda state, where: where == device and stand_in.set_state(state)
    states, drawn = generators.global_states(device), torch.rand(3, generator=stand_in)
    assert generators.set_global_states(states, device) == []
    assert torch.equal(torch.rand(3, generator=stand_in), drawn)
    assert generators.set_global_states(states, torch.device("cpu")) == ["cuda"]
