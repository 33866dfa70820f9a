"""How long ``python -m lightning_graceful runs`` takes for 1,000 runs, beside an interpreter that does nothing."""

import subprocess
import sys
import time
from pathlib import Path

from harness import print_table, scratch_directory, spread

# isort: split
from support.scripts import STATE, EndsAt, fit, life

RUNS, ROUNDS = 1000, 5


def seconds(*arguments: str) -> tuple[float, int]:
    began = time.perf_counter()
    lines = subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout.splitlines()
    return time.perf_counter() - began, len(lines)


def main() -> None:
    with scratch_directory():
        life(fit, EndsAt(2))
        (folder,) = STATE.iterdir()
        record = (folder / "record.json").read_text()
        for number in range(1, RUNS):
            (copy := Path(STATE, f"{number:012x}")).mkdir()
            (copy / "record.json").write_text(record.replace(folder.name, copy.name))
        rounds = [(seconds("-c", "pass")[0], *seconds("-m", "lightning_graceful", "runs")) for _ in range(ROUNDS)]
    idle, listing, lines = map(list, zip(*rounds, strict=True))
    assert set(lines) == {RUNS + 1}
    print_table("Listing runs", ["", "Seconds"], [["Python alone", spread(idle)], ["1,000 runs", spread(listing)]])


if __name__ == "__main__":
    main()
