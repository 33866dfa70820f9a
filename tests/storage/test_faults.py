"""An ``OSError`` in any one of our own file operations leaves a run to end as stock's does."""

import os
import random
import sys
from pathlib import Path

import lightning_graceful
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from support.jobs import JobFailed
from support.scripts import fit, life, names

SOURCE = os.path.dirname(lightning_graceful.__file__)
AUDITED = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.utime", "os.chmod")
AUDITED += ("os.chown", "os.truncate", "shutil.rmtree", "fcntl.flock", "fcntl.lockf")
SETTINGS = {
    "default": {"env": {}},
    "last": {"env": {}, "resume": "last"},
    "auto_resume": {"env": {"AUTO_RESUME": 1, "AUTOSAVE": "0.001 ms"}},
}


def is_our_own(frame):
    """Not an import, not Lightning's or the test's, and not the write of a checkpoint that the script asked for.

    A spawned rank hands its weights to the launcher in such a checkpoint too.
    """
    files, calls = [], []
    while frame is not None:
        files.append(frame.f_code.co_filename), calls.append(frame.f_code.co_name)
        frame = frame.f_back
    deciding = (file for file in files if file.startswith(SOURCE) or "lightning" in file or "importlib" in file)
    is_scripts_save = (
        any(file.endswith("model_checkpoint.py") for file in files) or "_collect_rank_zero_results" in calls
    )
    is_write = any(file.endswith("patches/saves.py") for file in files)
    return next(deciding, "").startswith(SOURCE) and not (is_scripts_save and is_write)


def fit_with_fault(directory, rank, nth, ranks, **options):
    """Each process counts its own operations, and notes them in a file."""
    os.mkdir(directory), os.chdir(directory)
    notes, counts = os.open("../operations", os.O_WRONLY | os.O_CREAT | os.O_APPEND), {}

    def operation(name):
        own_rank = int(os.environ.get("LOCAL_RANK", 0))
        if own_rank == rank and is_our_own(sys._getframe(1)):
            count = counts[os.getpid()] = counts.get(os.getpid(), 0) + 1
            if nth is None:
                os.write(notes, f"{count}\n".encode())
            if count == nth:
                os.write(2, f"The fault is in {name}\n".encode())
                raise OSError(5, "a fault that the test has placed")

    for name in ("stat", "lstat", "fsync"):  # these are not audited
        real = getattr(os, name)
        setattr(os, name, lambda *args, name=name, real=real, **kwargs: operation(name) or real(*args, **kwargs))
    sys.addaudithook(lambda event, args: event in AUDITED and operation(f"{event} {args[0]}"))
    launch = {"strategy": "ddp_fork", "devices": ranks} if ranks > 1 else {}
    saver = ModelCheckpoint("ckpt", save_last=True)
    fitted = fit(
        saver,
        logger=CSVLogger("logs", ""),
        log_every_n_steps=1,
        max_epochs=2,
        limit_train_batches=2,
        **launch,
        **options,
    )
    rank = None
    files = [name for name in names("ckpt") if not name.startswith("autosave") and not name.endswith(".partial")]
    return fitted.weights, files, Path("logs/version_0/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("setting", "ranks", "trials"),
    [
        ("last", 1, 8),
        ("auto_resume", 1, 8),
        ("auto_resume", 2, 2),
        *(pytest.param(setting, 1, None, marks=pytest.mark.heavy) for setting in SETTINGS),
        pytest.param("auto_resume", 2, None, marks=pytest.mark.heavy),
    ],
)
def test_an_error_in_each_of_our_file_operations(setting, ranks, trials):
    options = SETTINGS[setting]
    stock = life(fit_with_fault, "stock", None, None, ranks, **options | {"env": {"": 0}}).result
    places = []
    for rank in range(ranks):
        Path("operations").write_text("")
        assert life(fit_with_fault, f"whole {rank}", rank, None, ranks, **options).result == stock
        places += [(rank, nth + 1) for nth in range(max(map(int, Path("operations").read_text().split()), default=0))]
    assert len(places) > 20
    failures = []  # all of them, since a whole pass takes minutes
    for rank, nth in random.Random(0).sample(places, trials) if trials else places:
        try:
            assert life(fit_with_fault, f"{rank} {nth}", rank, nth, ranks, **options).result == stock
        except (AssertionError, JobFailed) as error:
            failures.append(f"Operation {nth} of rank {rank}: {error}")
    assert not failures, "\n".join(failures)
