"""What the package costs a run that nobody stops."""

import compileall
import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from harness import MODES, ROOT, mean_with_margin, scratch_directory, spread

# isort: split
import pytorch_lightning as pl
import torch
from turns import Times, Turns, take_turns, use_all_cores

from support.jobs import Fork, python
from support.training import Model, loader, make_trainer

ROUNDS = 24
TIMED_STEPS = 3000
TURN_STEPS = 20


class Tiny(Model):
    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class Between(pl.Callback):
    """Calls ``start`` and ``end`` around the steps of rank 0, and keeps what ``end`` returns."""

    def __init__(self, start: Callable[[], object], end: Callable[[object], float]) -> None:
        self.start, self.end = start, end

    def on_train_epoch_start(self, trainer: pl.Trainer, _: object) -> None:
        self.began = self.start()

    def on_train_epoch_end(self, trainer: pl.Trainer, _: object) -> None:
        result = self.end(self.began)
        if trainer.is_global_zero:
            Path("measured").write_text(str(result))


def fit(*callbacks: pl.Callback, steps: int, workers: int = 0, ranks: int = 1) -> float:
    trainer = make_trainer(*callbacks, max_epochs=1, devices=ranks, strategy="ddp_fork" if ranks > 1 else "auto")
    model, data = Tiny(), loader(4 * steps * ranks, num_workers=workers, shuffle=True)
    gc.freeze()  # or a full collection of the imported modules lands in some runs and not in others
    began = time.perf_counter()
    trainer.fit(model, data)
    return time.perf_counter() - began


def fit_in_turns(workers: int, turns: Turns) -> Times:
    pause = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *args: args[-1] % TURN_STEPS or turns.pass_on())
    trainer, model = make_trainer(pause, max_epochs=1), Tiny()
    data = loader(4 * TIMED_STEPS + 4, num_workers=workers, shuffle=True, worker_init_fn=use_all_cores)
    gc.freeze()
    return turns.time(lambda: trainer.fit(model, data))


def one_process(workers: int) -> None:
    environments = MODES | {"stock again": MODES["stock"]}
    rounds = [take_turns(partial(fit_in_turns, workers), environments, number) for number in range(ROUNDS)]
    print(f"fit with {workers} workers: stock {spread([sum(times['stock'].turns) for times in rounds])} s")
    for name in ("patched", "stock again"):
        pairs = [(times[name], times["stock"]) for times in rounds]
        whole = mean_with_margin([sum(own.turns) / sum(stock.turns) for own, stock in pairs])
        cpu = mean_with_margin([own.cpu / stock.cpu for own, stock in pairs])
        ends = mean_with_margin([1000 * (_ends(own) - _ends(stock)) for own, stock in pairs], 1)
        print(f"  {name} / stock: time {whole}, CPU of all processes {cpu}; start and end {ends} ms more", flush=True)


def _ends(times: Times) -> float:
    return times.turns[0] + times.turns[-1]


def two_ranks() -> None:
    seconds: dict[str, list[float]] = {mode: [] for mode in MODES}
    for pair in range(ROUNDS):
        for mode in sorted(MODES, reverse=pair % 2 == 1):
            with scratch_directory():
                seconds[mode].append(Fork(fit, steps=500, ranks=2, env=MODES[mode]).result())
    ratios = [ours / stock for ours, stock in zip(seconds["patched"], seconds["stock"], strict=True)]
    print(f"two ranks: stock {spread(seconds['stock'])} s, patched / stock {mean_with_margin(ratios)}", flush=True)


def bytecodes(workers: int) -> float:
    """Python instructions of the main thread for each step. Nothing that we add to a step runs long in C."""
    count = [0]

    def trace(frame: object, event: str, _: object) -> object:
        frame.f_trace_opcodes = True
        count[0] += event == "opcode"
        return trace

    fit(
        Between(lambda: sys.settrace(trace), lambda _: sys.settrace(None) or count[0] / 200), steps=200, workers=workers
    )
    return float(Path("measured").read_text())


def memory_growth() -> float:
    sizes = []
    note = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda *args: args[-1] in (1999, 19_999) and sizes.append(psutil.Process().memory_info().rss)
    )
    fit(note, steps=20_000)
    return (sizes[1] - sizes[0]) / 1024


def activation() -> float:
    """In a new interpreter: importing the package, checking the seams and patching them."""
    compileall.compile_dir(ROOT / "pytorch_lightning", quiet=1)  # as pip does when it installs
    code = (
        "import time, pytorch_lightning; began = time.perf_counter();"
        "from lightning_graceful.activation import for_pytorch_lightning as activate; activate();"
        "print(1000 * (time.perf_counter() - began))"
    )
    job = python("-c", code)
    job.wait()
    return float(job.output.split()[-1])


def main() -> None:
    one_process(workers=0)
    one_process(workers=4)
    two_ranks()
    with scratch_directory():
        for workers in (0, 4):
            stock, ours = (Fork(bytecodes, workers, env=env).result() for env in MODES.values())
            print(f"bytecodes a step, {workers} workers: stock {stock:.0f}, patched {ours:.0f}, {ours / stock:.4f}")
        growth = {mode: Fork(memory_growth, env=env).result(200) for mode, env in MODES.items()}
        print(f"memory growth from step 2,000 to 20,000, KiB: {growth}")
        print(f"activation: {spread([activation() for _ in range(15)], 1)} ms")


if __name__ == "__main__":
    main()
