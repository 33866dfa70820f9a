"""What the package costs a run that nobody stops. Usage: overhead.py [ROUNDS]"""

import gc
import statistics
import sys
import time
import timeit
from functools import partial
from typing import NamedTuple

from harness import MODES, mean_with_margin, measure, print_table

# isort: split
import pytorch_lightning as pl
import torch
from turns import Times, Turns, take_turns, use_all_cores

from support.training import Model, loader, make_trainer

MATRIX = torch.rand(128, 128)


class Case(NamedTuple):
    name: str
    steps: int
    steps_in_a_turn: int
    workers: int = 0
    step_seconds: float = 0
    noisy: bool = False


CASES = [
    Case("Steps of 10 ms, 4 workers", 300, 4, workers=4, step_seconds=0.01),
    Case("Tiny steps, no workers", 2400, 20),
    Case("Tiny steps, 4 workers", 700, 20, workers=4),
    Case("Tiny steps, 4 workers that draw random numbers", 700, 20, workers=4, noisy=True),
]


class Busy(Model):
    def __init__(self, products: int = 0) -> None:
        super().__init__()
        self.products = products

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        for _ in range(self.products):
            MATRIX @ MATRIX
        return self.net(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


def products_in(seconds: float) -> int:
    """A step does a fixed amount of work, since one that watched the clock would hide being slowed down."""
    return round(seconds / statistics.median(timeit.repeat(lambda: MATRIX @ MATRIX, number=1, repeat=2000)))


def fit_in_turns(case: Case, products: int, turns: Turns) -> Times:
    pause = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda *args: args[-1] % case.steps_in_a_turn or turns.pass_on()
    )
    trainer, model = make_trainer(pause, max_epochs=1), Busy(products)
    data = loader(4 * case.steps + 4, case.noisy, num_workers=case.workers, shuffle=True, worker_init_fn=use_all_cores)
    gc.freeze()  # or a full collection of the imported modules lands in some runs and not in others
    return turns.time(lambda: trainer.fit(model, data))


def compare(case: Case, count: int) -> list[str]:
    job = partial(fit_in_turns, case, products_in(case.step_seconds))
    rounds = [take_turns(job, MODES | {"control": MODES["stock"]}, number) for number in range(count)]

    def ratio(name: str, measured: str) -> str:
        return mean_with_margin([getattr(each[name], measured) / getattr(each["stock"], measured) for each in rounds])

    step = statistics.median(1000 * each["stock"].steps / case.steps for each in rounds)
    ends = mean_with_margin([1000 * (each["patched"].ends - each["stock"].ends) for each in rounds], 0)
    ratios = [ratio("patched", "steps"), ratio("control", "steps"), ends, ratio("patched", "whole")]
    return [case.name, f"{step:.2f}", *ratios, ratio("patched", "cpu")]


def fit_on_two_ranks() -> float:
    trainer = make_trainer(max_epochs=1, devices=2, strategy="ddp_fork")
    gc.freeze()
    began = time.perf_counter()
    trainer.fit(Busy(), loader(8 * 500, shuffle=True))
    return time.perf_counter() - began


def two_ranks(count: int) -> str:
    orders = (sorted(MODES, reverse=pair % 2 == 1) for pair in range(count))
    pairs = [{mode: measure(fit_on_two_ranks, env=MODES[mode]) for mode in order} for order in orders]
    return mean_with_margin([pair["patched"] / pair["stock"] for pair in pairs])


def main(rounds: int = 6) -> None:
    header = ["", "Stock's step, ms", "Steps", "Control", "Start and end, ms more", "Whole `fit`", "CPU time"]
    rows = [compare(case, rounds) for case in CASES]
    rows.append(["Tiny steps, two ranks", "", "", "", "", two_ranks(rounds), ""])
    print_table("A run that nobody stops", header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
