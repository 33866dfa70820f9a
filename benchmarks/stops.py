"""How a stop ends and how long it takes, patched beside stock and Ignite. Usage: stops.py [PLOT]"""

import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from harness import MODES, measure, print_table, scratch_directory, spread

# isort: split
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from plot import draw

from support.jobs import Fork, JobFailed, signal_group, signal_self, wait_for
from support.training import At, Model, Rows, Stuck, loader, make_trainer, workers

TRIALS = 20
HANG_SECONDS = 10
STUCK_COUNTS = (1, 4, 10)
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
    time.sleep(random.Random(seed).uniform(0, 0.7))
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
        Path(f"stuck-{count}").touch()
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


def loaded_again(batch: int) -> tuple[int, str]:
    rows = torch.utils.data.DataLoader(Counted(batch + 10), shuffle=True)
    with suppress(KeyboardInterrupt):
        make_trainer(At("on_train_batch_end", signal_self, batch), max_epochs=1).fit(Model(), rows)
    Counted.loads.value, began = 0, time.monotonic()
    make_trainer(max_epochs=1).fit(Model(), rows, ckpt_path="last")
    return Counted.loads.value - 10, f"{time.monotonic() - began:.2f}"


def random_ctrl_cs() -> dict[str, Counter[str]]:
    trials: dict[str, list] = {name: [] for name in (*MODES, "Ignite")}
    for seed in range(TRIALS):
        for name, results in trials.items():
            with scratch_directory():
                results.append(ctrl_c(name, seed))
    outcomes = {name: Counter(outcome for outcome, _, _ in results) for name, results in trials.items()}
    rows = []
    for name, results in trials.items():
        seconds, lost = ([result[column] for result in results if result[1] is not None] for column in (1, 2))
        endings = "; ".join(f"{count} {outcome}" for outcome, count in outcomes[name].most_common())
        rows.append([name, endings, spread(seconds), f"{max(seconds):.2f}", spread(lost, 0)])
    print_table("Ctrl+C", ["", "How it ended", "Seconds", "Longest", "Steps lost"], rows)
    return {mode: outcomes[mode] for mode in MODES}


def main(plot: str | None = None) -> None:
    with scratch_directory():
        # Stock only sleeps through its many seconds, so the other measurements can use them.
        waiting = {count: Fork(stuck_shutdown, count, env=MODES["stock"]) for count in STUCK_COUNTS}
        wait_for(lambda: all(Path(f"stuck-{count}").exists() for count in STUCK_COUNTS))
        outcomes = random_ctrl_cs()
        stuck = {"stock": {count: job.result(300) for count, job in waiting.items()}}
    stuck["patched"] = {count: measure(stuck_shutdown, count) for count in STUCK_COUNTS}
    rows = [[count, *(f"{stuck[mode][count]:.1f}" for mode in MODES)] for count in STUCK_COUNTS]
    print_table("Stuck workers", ["Workers", "Stock, seconds", "Patched, seconds"], rows)
    rows = [[f"{batch:,}", *measure(loaded_again, batch)] for batch in (1000, 10_000)]
    print_table("Resume", ["Stopped at batch", "Samples loaded again", "Seconds"], rows)
    if plot:
        draw(outcomes, RIGHT, stuck, Path(plot))


if __name__ == "__main__":
    main(*sys.argv[1:])
