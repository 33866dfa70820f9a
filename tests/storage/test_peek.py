import argparse
import collections
import enum
import os
import pickle
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from lightning_graceful.storage.files import remove_checkpoint
from lightning_graceful.storage.peek import Damaged, Opaque, UnknownFormat, peek

pytestmark = pytest.mark.short

PLAIN = {"global_step": 7, "loops": {"a": [1.5, None, (True, "é")], "bytes": b"\xff\0", "set": {3}}}


class Colour(enum.Enum):
    RED = 1


class MakesDirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def save_sharded(directory):
    torch.distributed.checkpoint.save({"weight": torch.ones(1000)}, checkpoint_id=directory)
    torch.save(PLAIN, f"{directory}/meta.pt")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("path", ["a [1].ckpt", "memory://runs/a.ckpt"])
def test_plain_values_come_back_and_no_code_runs(path, protocol):
    foreign = [torch.ones(2), np.ones(2), Colour.RED, Path("a"), argparse.Namespace(a=1), MakesDirectory()]
    foreign += [collections.defaultdict(list, a=[1]), collections.deque([1, 2]), torch.nn.Linear(1, 1)]
    with fsspec.filesystem("memory" if "://" in path else "file").open(path, "wb") as file:
        weights = torch.nn.Linear(1, 1).state_dict()
        torch.save(PLAIN | {"foreign": foreign, "state_dict": weights}, file, pickle_protocol=protocol)
    values = peek(path)
    assert [type(value) for value in values.pop("foreign")] == [Opaque] * len(foreign)
    assert list(values.pop("state_dict")) == ["weight", "bias"]
    assert values == PLAIN and not os.path.exists("ran")


def test_tensors_are_not_read():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    torch.save(PLAIN | {"weight": torch.zeros(10_000_000)}, "a.ckpt")
    before = bytes_read()
    tracemalloc.start()
    assert peek("a.ckpt")["global_step"] == 7
    assert tracemalloc.get_traced_memory()[1] < 2e6 and bytes_read() - before < 2e6


def test_a_file_cut_anywhere_is_damaged():
    torch.save(PLAIN | {"weight": torch.ones(10)}, "a.ckpt")
    whole = Path("a.ckpt").read_bytes()
    flipped = whole.replace(b"global_step", b"global_stop")
    for content in [*(whole[:length] for length in range(len(whole))), bytes(len(whole)), flipped]:
        Path("a.ckpt").write_bytes(content)
        with pytest.raises(Damaged) as caught:
            peek("a.ckpt")
        assert caught.type is Damaged


def test_other_formats_and_missing_files_are_told_apart():
    Path("a.ckpt").write_bytes(pickle.dumps(PLAIN))
    with pytest.raises(UnknownFormat):
        peek("a.ckpt")
    with pytest.raises(FileNotFoundError):
        peek("b.ckpt")


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="new in torch 2.6")
def test_a_file_without_checksums_is_whole():
    torch.serialization.set_crc32_options(False)
    torch.save(PLAIN, "a.ckpt")
    assert peek("a.ckpt") == PLAIN


@pytest.mark.parametrize("part", [".metadata", "__0_0.distcp", "meta.pt"])
def test_a_sharded_directory_needs_every_part_whole(part):
    save_sharded("a.ckpt")
    fsspec.filesystem("memory").put("a.ckpt", "/a.ckpt", recursive=True)
    assert peek("a.ckpt") == peek("memory://a.ckpt") == PLAIN
    os.truncate(f"a.ckpt/{part}", os.path.getsize(f"a.ckpt/{part}") - 1)
    with pytest.raises(Damaged, match=part):
        peek("a.ckpt")
    os.unlink(f"a.ckpt/{part}")
    fsspec.filesystem("memory").rm(f"/a.ckpt/{part}")
    for path in ("a.ckpt", "memory://a.ckpt"):
        with pytest.raises(Damaged, match=f"has no {part}"):
            peek(path)


def test_removing_takes_either_kind_and_only_the_link_of_a_link():
    save_sharded("a [1].ckpt")
    torch.save(PLAIN, "b.ckpt")
    os.symlink("a [1].ckpt", "link.ckpt")
    remove_checkpoint("link.ckpt")
    assert peek("a [1].ckpt") == PLAIN
    for path in ("a [1].ckpt", "b.ckpt", "missing.ckpt"):
        remove_checkpoint(path)
    assert os.listdir() == []
