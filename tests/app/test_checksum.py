from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning_graceful.app.check.checksum import checksum


@dataclass(slots=True)
class Slotted:
    value: object


def cyclic(number):
    batch = SimpleNamespace(number=number)
    batch.itself = batch
    return batch


BATCHES = {
    "scalar": lambda number: torch.tensor(number, dtype=torch.bfloat16, requires_grad=True),
    "strided": lambda number: torch.full((1, 6), number)[:, ::6],
    "sparse": lambda number: (torch.eye(3) * number).to_sparse_csr(),
    "nested": lambda number: torch.nested.nested_tensor([torch.ones(2), torch.full((3,), float(number))]),
    "mapping": lambda number: UserDict(text=["a", f"é{number}"], empty=torch.zeros(0), other=object()),
    "arrays": lambda number: (np.arange(3), np.array([[None, number]], dtype=object)),
    "slots": lambda number: Slotted(np.float32(number)),
    "cyclic": cyclic,
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_checksum_follows_the_value_and_not_the_object(kind):
    one, same, other = map(BATCHES[kind], (1, 1, 2))
    assert checksum(one) == checksum(same) != checksum(other)
