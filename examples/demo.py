"""Ends ``train.py`` by Ctrl+C, ``kill -9`` and lack of memory, and runs it again, without the package and with it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")
WATCHDOG_SECONDS = 120


def train(directory: Path, is_patched: bool, signum: int | None = None, *, is_greedy: bool = False) -> tuple[int, str]:
    greed = {"OUT_OF_MEMORY_AT": "400"} if is_greedy else {}
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(
            [sys.executable, TRAIN, directory],
            env=os.environ | greed | {"PL_GRACEFUL": str(int(is_patched)), "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
        )
        try:
            deadline = time.monotonic() + WATCHDOG_SECONDS
            while signum and job.poll() is None and time.monotonic() < deadline:
                if (directory / "last.ckpt").exists():
                    time.sleep(0.4)  # into the second epoch
                    send(job, signum)
                    break
                time.sleep(0.01)
            job.wait(WATCHDOG_SECONDS)
        finally:
            send(job, signal.SIGKILL)
        log.seek(0)
        return job.returncode, log.read()


def send(job: subprocess.Popen, signum: int) -> None:
    if job.poll() is None and job.pid > 1:
        os.killpg(job.pid, signum)


def find(pattern: str, text: str, otherwise: str = "no") -> str:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else otherwise


def stop_and_resume(directory: Path, is_patched: bool, signum: int | None, expected: str) -> dict[str, str]:
    status, stopped = train(directory, is_patched, signum, is_greedy=signum is None)
    _, resumed = train(directory, is_patched)
    weights = find(r"weights (\w{8})$", resumed, "none")
    return {
        "process": f"dies by {signal.Signals(-status).name}" if status < 0 else f"exits {status}",
        "traceback ends in": find(r"^(KeyboardInterrupt|\w+Error)\b", stopped, "none"),
        "on_train_end ran": find(r"on_train_end (at step \d+)", stopped),
        "resumed from": Path(find(r"checkpoint path at (\S+)", resumed, "nothing")).name,
        "went on at": find(r"on_train_start at (step \d+)", resumed),
        "final weights": f"{weights} ({'equal' if weights == expected else 'different'})",
    }


def main() -> int:
    is_equal = True
    with tempfile.TemporaryDirectory() as scratch:
        print("Training with stock Lightning, undisturbed...", flush=True)
        status, whole = train(Path(scratch, "whole"), is_patched=False)
        if status:
            sys.exit(whole)
        expected = find(r"weights (\w{8})$", whole)
        print(f"It ends with weights {expected}.")
        for title, signum in {"Ctrl+C": signal.SIGINT, "kill -9": signal.SIGKILL, "Out of memory": None}.items():
            print(f"\n{title} in the second epoch, then the same command again:\n", flush=True)
            stock, patched = (
                stop_and_resume(Path(scratch, f"{signum}-{on}"), on, signum, expected) for on in (False, True)
            )
            for row in [("", "stock", "lightning-graceful"), *((name, stock[name], patched[name]) for name in stock)]:
                print("{:20}{:24}{}".format(*row))
            is_equal &= "equal" in patched["final weights"]
    return not is_equal


if __name__ == "__main__":
    sys.exit(main())
