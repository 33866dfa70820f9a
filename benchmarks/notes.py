"""What the undo points for a save at an error cost each step. Usage: notes.py [STEPS]"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from itertools import pairwise

from harness import measure, print_table

# isort: split
import torch
from lightning_graceful.lightning.saving.undo_points import UndoPoints
from pytorch_lightning.callbacks import ModelCheckpoint

from support.training import Model, loader, make_trainer

TIMED = (
    *("before_fetch", "after_fetch", "after_closure", "before_optimizer_hooks", "begin_changing_weights"),
    *("callbacks_of_call", "_taking_points", "_reach", "are_callbacks_idle_after_batch"),
)


class Deep(Model):
    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        layers = torch.nn.Linear, torch.nn.BatchNorm1d, torch.nn.ReLU, torch.nn.Dropout
        arguments = (width, width), (width,), (), (0.1,)
        body = [kind(*each) for _ in range(blocks) for kind, each in zip(layers, arguments, strict=True)]
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), *body, torch.nn.Linear(width, 1))


def job(blocks: int, width: int, steps: int) -> tuple[int, float, float]:
    """The number of modules, and the median seconds of a step and of its points."""
    trainer, model = make_trainer(ModelCheckpoint("saved"), max_epochs=1), Deep(blocks, width)
    spent: dict[int, float] = defaultdict(float)
    began: list[float] = []
    depth = 0

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        @wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            nonlocal depth
            depth, start = depth + 1, time.perf_counter()
            if method.__name__ == TIMED[0]:
                began.append(start)
            result = method(*args, **kwargs)
            depth -= 1
            if not depth:
                spent[len(began)] += time.perf_counter() - start
            return result

        return call

    for name in TIMED:
        setattr(UndoPoints, name, timed(getattr(UndoPoints, name)))
    trainer.fit(model, loader(32 * steps, batch_size=32))
    step = statistics.median(later - earlier for earlier, later in pairwise(began))
    return len(list(model.modules())), step, statistics.median(spent.values())


def main(steps: int = 200) -> None:
    rows = []
    for blocks, width in ((4, 384), (50, 96)):
        modules, step, points = measure(job, blocks, width, steps)
        rows.append([modules, f"{step * 1e3:.1f}", f"{points * 1e3:.2f}", f"{points / step:.1%}"])
    print_table("Undo points", ["Modules", "Step, ms", "Its undo points, ms", "Share"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
