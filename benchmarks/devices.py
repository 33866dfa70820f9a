"""A step's time and the peak device memory against stock, and an autosave's pause. Usage: devices.py [cuda|cpu]"""

import statistics
import sys
import time

from harness import MODES, measure, print_table, spread

# isort: split
import pytorch_lightning as pl
import torch

from support.training import Model, loader, make_trainer

ROUNDS, STEPS, WARM_UP = 3, 120, 20
WAYS = {**MODES, "patched, with autosaves": {"PL_GRACEFUL_AUTOSAVE": "0.5"}}


class Clock(pl.Callback):
    """Never waits for the device inside the run, since that would hide a wait that the package adds."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.gaps: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        if len(self.ends) > WARM_UP:
            self.gaps.append(time.perf_counter() - self.ends[-1])

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: object) -> None:
        if trainer.global_step in (WARM_UP, STEPS) and module.device.type == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def run(device: str) -> tuple[float, float, float]:
    width = 4096 if device == "cuda" else 512
    model, clock = Model(width), Clock()
    for _ in range(4):
        model.net.insert(1, torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)))
    trainer = make_trainer(clock, accelerator=device, devices=1, max_steps=STEPS)
    trainer.fit(model, loader(64 * STEPS, batch_size=64))
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return (clock.ends[-1] - clock.ends[WARM_UP - 1]) / (STEPS - WARM_UP), max(clock.gaps), peak / 1e6


def main(device: str = "cuda") -> None:
    if device == "cuda" and not measure(torch.cuda.is_available, env={}):
        print("Skipped: there is no CUDA device here.")
        return
    rounds = [{name: measure(run, device, env=env) for name, env in WAYS.items()} for _ in range(ROUNDS)]
    rows = [
        [
            name,
            spread([each[name][0] / each["stock"][0] for each in rounds]),
            spread([each[name][1] * 1000 for each in rounds]),
            f"{statistics.median(each[name][2] for each in rounds):.0f}",
        ]
        for name in WAYS
    ]
    print_table(f"On {device}", ["", "A step, in stock's", "Longest gap between steps, ms", "Peak device MB"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
