"""The time and the extra memory of one save, with and without the package: saves.py [GIGABYTES [ROUNDS]]."""

import os
import re
import sys
import time
from pathlib import Path

from harness import MODES, print_table, scratch_directory, spread

# isort: split
import torch

from support.jobs import Fork
from support.training import make_trainer

TENSORS = 64


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def save(checkpoint: dict[str, torch.Tensor]) -> tuple[float, float, float]:
    strategy = make_trainer().strategy
    os.sync()  # so that no save pays for the one before
    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak_megabytes(), time.perf_counter()
    strategy.save_checkpoint(checkpoint, os.path.abspath("last.ckpt"))
    returned = time.perf_counter()
    with open("last.ckpt", "rb") as file:
        os.fsync(file.fileno())
    return returned - start, time.perf_counter() - start, peak_megabytes() - before


def write_raw(checkpoint: dict[str, torch.Tensor]) -> tuple[float, float, float]:
    """Also through a new file, since overwriting one needs no new blocks or pages."""
    os.sync()
    start = time.perf_counter()
    with open("raw", "wb") as file:
        for tensor in checkpoint.values():
            file.write(tensor.numpy())
        file.flush()
        os.fsync(file.fileno())
    os.replace("raw", "last.ckpt")
    seconds = time.perf_counter() - start
    return seconds, seconds, 0


def main(gigabytes: float = 1, rounds: float = 5) -> None:
    checkpoint = {str(number): torch.rand(int(gigabytes * 1e9 / 4 / TENSORS)) for number in range(TENSORS)}
    results = {mode: [] for mode in ("raw", *MODES)}
    with scratch_directory():
        Fork(save, checkpoint).result(600)  # every measured save replaces a file
        for _ in range(int(rounds)):
            results["raw"].append(Fork(write_raw, checkpoint).result(600))
            for mode, environment in MODES.items():
                results[mode].append(Fork(save, checkpoint, env=environment).result(600))
    rows = []
    for mode, saves in results.items():
        returned, on_disk, memory = zip(*saves, strict=True)
        ratios = [
            [one[0] / other[0] for one, other in zip(saves, results[base], strict=True)] for base in ("stock", "raw")
        ]
        rows.append([mode, *(spread(each, 2) for each in (returned, *ratios, on_disk)), spread(memory, 0)])
    header = ["", "Seconds until it returns", "In stock's", "In raw writes", "Seconds until on disk", "Extra MB"]
    print_table(f"Saving {gigabytes:g} GB", header, rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
