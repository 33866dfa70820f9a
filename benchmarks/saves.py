"""The time and the extra memory of one save, with and without the package: saves.py [GIGABYTES [ROUNDS]]."""

import os
import re
import sys
import time
from pathlib import Path

from harness import MODES, scratch_directory, spread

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


def main(gigabytes: float = 1, rounds: float = 5) -> None:
    checkpoint = {str(number): torch.rand(int(gigabytes * 1e9 / 4 / TENSORS)) for number in range(TENSORS)}
    results = {mode: [] for mode in MODES}
    with scratch_directory():
        Fork(save, checkpoint).result(600)  # every measured save replaces a file
        for _ in range(int(rounds)):
            for mode, environment in MODES.items():
                results[mode].append(Fork(save, checkpoint, env=environment).result(600))
    print(f"| Saving {gigabytes:g} GB | Seconds until it returns | Seconds until it is on disk | Extra memory, MB |")
    print("|---|---|---|---|")
    for mode, saves in results.items():
        returned, on_disk, memory = zip(*saves, strict=True)
        print(f"| {mode} | {spread(returned, 2)} | {spread(on_disk, 2)} | {spread(memory, 0)} |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
