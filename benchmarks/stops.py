"""How a stop ends and how long it takes, patched beside stock and Ignite. Usage: stops.py PLOT"""

import multiprocessing
import random
import signal
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from harness import MODES, scratch_directory, spread

# isort: split
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from plot import draw

from support.jobs import Fork, JobFailed, signal_group, signal_self, wait_for
from support.training import At, Model, Rows, Stuck, loader, make_trainer, workers

TRIALS = 20
HANG_SECONDS = 10
RIGHT = "KeyboardInterrupt, hooks run"


def data() -> torch.utils.data.DataLoader:
    return loader(400, shuffle=True, num_workers=10)


def lightning_job() -> tuple[str, float, int]:
    model, trainer = Model(), make_trainer(At("on_train_batch_end", Path("began").touch), max_epochs=-1)
    try:
        trainer.fit(model, data())
    except BaseException as error:
        ended, outcome = time.monotonic(), type(error).__name__
    saved = max((torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")), default=0)
    return outcome + (", hooks run" if model.calls["on_train_end"] else ""), ended, trainer.global_step - saved


def ignite_job() -> tuple[str, float, int]:
    """Ignite installs no handler by itself. This one ends the run with `terminate`, and saves on that event."""

    def step(engine: Engine, batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
        if engine.state.iteration == 1:
            Path("began").touch()

    model = Model()
    optimizer, engine, outcome = model.configure_optimizers(), Engine(step), "returns, hooks run"
    saver = Checkpoint({"engine": engine, "model": model, "optimizer": optimizer}, "saved")
    engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, saver)
    signal.signal(signal.SIGINT, lambda *_: engine.terminate())
    try:
        engine.run(data(), max_epochs=10**6)
    except BaseException as error:
        outcome = type(error).__name__
    ended = time.monotonic()
    saved = torch.load(saver.last_checkpoint)["engine"]["iteration"] if saver.last_checkpoint else 0
    return outcome, ended, engine.state.iteration - saved


def ctrl_c(name: str, seed: int) -> tuple[str, float | None, int | None]:
    job = Fork(ignite_job) if name == "Ignite" else Fork(lightning_job, env=MODES[name])
    wait_for(Path("began").exists)
    time.sleep(random.Random(seed).uniform(0, 1.5))
    sent = time.monotonic()
    job.signal(signal.SIGINT, group=True)
    try:
        outcome, ended, lost = job.result(HANG_SECONDS)
    except JobFailed:
        return f"not over in {HANG_SECONDS} s", None, None
    return outcome, ended - sent, lost


def stuck_shutdown(count: int) -> float:
    rows, sent = Stuck(first=1), []

    def stop() -> None:
        rows.await_workers(count)
        sent.append(time.monotonic())
        signal_group(signal.SIGINT)

    with suppress(KeyboardInterrupt, SystemExit):
        make_trainer(At("on_train_batch_end", stop)).fit(Model(), torch.utils.data.DataLoader(rows, num_workers=count))
    wait_for(lambda: not workers(), 200)
    return time.monotonic() - sent[0]


class Counted(Rows):
    loads = multiprocessing.Value("i", 0)

    def __getitem__(self, index: int) -> torch.Tensor:
        self.loads.value += 1
        return super().__getitem__(index)


def loaded_again(batch: int) -> tuple[int, float]:
    rows = torch.utils.data.DataLoader(Counted(batch + 10), shuffle=True)
    with suppress(KeyboardInterrupt):
        make_trainer(At("on_train_batch_end", signal_self, batch), max_epochs=1).fit(Model(), rows)
    Counted.loads.value, began = 0, time.monotonic()
    make_trainer(max_epochs=1).fit(Model(), rows, ckpt_path="last")
    return Counted.loads.value - 10, time.monotonic() - began


def measure(function: object, *args: object, mode: str = "patched", timeout: float = 600) -> object:
    with scratch_directory():
        return Fork(function, *args, env=MODES[mode]).result(timeout)


def main(plot: Path) -> None:
    trials: dict[str, list] = {name: [] for name in (*MODES, "Ignite")}
    for seed in range(TRIALS):
        for name, results in trials.items():
            with scratch_directory():
                results.append(ctrl_c(name, seed))
    outcomes = {name: Counter(outcome for outcome, _, _ in results) for name, results in trials.items()}
    for name, results in trials.items():
        seconds, lost = ([result[column] for result in results if result[1] is not None] for column in (1, 2))
        print(f"Ctrl+C, {name}: {dict(outcomes[name])}")
        print(f"  {spread(seconds)} s, longest {max(seconds):.3f} s; steps lost {spread(lost, 0)}, most {max(lost)}")
    stuck: dict[str, dict[int, float]] = {mode: {} for mode in MODES}
    for count in (1, 4, 10):
        ours = [measure(stuck_shutdown, count) for _ in range(3)]
        stuck["patched"][count] = statistics.median(ours)
        stuck["stock"][count] = measure(stuck_shutdown, count, mode="stock")
        print(f"{count} stuck workers: stock {stuck['stock'][count]:.1f} s, patched {spread(ours)} s", flush=True)
    for batch in (1000, 10_000, 100_000):
        print("resume at batch {}: {} samples loaded again, {:.2f} s".format(batch, *measure(loaded_again, batch)))
    draw({mode: outcomes[mode] for mode in MODES}, RIGHT, stuck, plot)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
