"""Stops ``train.py`` with a real SIGINT to its process group and resumes it, without the patch and with it."""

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


def train(directory: Path, is_patched: bool, is_stopped: bool = False) -> tuple[int, str]:
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(
            [sys.executable, TRAIN, directory],
            env=os.environ | {"PL_GRACEFUL": str(int(is_patched)), "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
        )
        try:
            deadline = time.monotonic() + WATCHDOG_SECONDS
            while is_stopped and job.poll() is None and time.monotonic() < deadline:
                if (directory / "last.ckpt").exists():
                    time.sleep(0.4)  # into the second epoch
                    send(job, signal.SIGINT)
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


def stop_and_resume(directory: Path, is_patched: bool, expected: str) -> dict[str, str]:
    status, stopped = train(directory, is_patched, is_stopped=True)
    _, resumed = train(directory, is_patched)
    weights = find(r"weights (\w{8})$", resumed, "none")
    return {
        "process": f"dies by {signal.Signals(-status).name}" if status < 0 else f"exits {status}",
        "traceback ends in": find(r"^(KeyboardInterrupt|\w+Error)\b", stopped, "none"),
        "on_train_end ran": find(r"on_train_end (at step \d+)", stopped),
        "resumed from": Path(find(r"checkpoint path at (\S+)", resumed, "nothing")).name,
        "final weights": f"{weights} ({'equal' if weights == expected else 'different'})",
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        print("Training once undisturbed, then stopping and resuming with stock Lightning and with the patch...")
        status, whole = train(Path(scratch, "whole"), is_patched=False)
        if status:
            sys.exit(whole)
        expected = find(r"weights (\w{8})$", whole)
        stock, patched = (stop_and_resume(Path(scratch, str(on)), on, expected) for on in (False, True))
    print(f"\nA stock run that nobody stops ends with weights {expected}. After Ctrl+C:\n")
    for row in [("", "stock", "lightning-graceful"), *((name, stock[name], patched[name]) for name in stock)]:
        print("{:20}{:24}{}".format(*row))
    return "equal" not in patched["final weights"]


if __name__ == "__main__":
    sys.exit(main())
