"""A large autosave is copied, and then written on a thread while training goes on."""

import gc
import itertools
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from lightning_graceful import configure, last_report
from lightning_graceful.base.memory import available_memory
from lightning_graceful.base.torch_internals.archives import Archive
from lightning_graceful.lightning.saving import autosaves
from lightning_graceful.lightning.saving.autosave import Schedule
from lightning_graceful.storage import background
from lightning_graceful.storage.host_buffer import HostBuffer, ShortOfMemory
from lightning_graceful.storage.streaming import save_archive, save_checkpoint
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import Fork, signal_self
from support.training import At, Model, loader, make_trainer, raiser, weights

pytestmark = pytest.mark.short


class Large(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(2**21))

    def on_train_batch_end(self, *_):
        self.steps += 1


def fit(*callbacks, **options):
    configure(autosave=1e-6, auto_resume=True)
    torch.manual_seed(0)
    model = Large()
    trainer = make_trainer(*callbacks, **{"max_epochs": 1, "enable_checkpointing": False} | options)
    try:
        trainer.fit(model, loader())
    except (KeyboardInterrupt, ValueError):
        return last_report(trainer)
    return weights(model)


def saved_steps():
    """Also checks that each file has the weights of its own step."""
    checkpoints = [torch.load(path) for path in Path().rglob("*.ckpt")]
    assert all((each["state_dict"]["steps"] == each["global_step"]).all() for each in checkpoints)
    return sorted(each["global_step"] for each in checkpoints)


def hold_writes(then=save_archive):
    """Each write goes on only once somebody waits for it."""
    awaited, wait = threading.Semaphore(0), background.BackgroundWork.wait

    def release_and_wait(work):
        if not work.is_over:
            awaited.release()
        wait(work)

    def held(*args):
        assert awaited.acquire(timeout=30)
        then(*args)

    HostBuffer.reserve = lambda *_: None
    background.BackgroundWork.wait, autosaves.save_archive = release_and_wait, held


def test_the_file_is_the_one_that_torch_would_have_written_at_the_time_of_the_copy():
    weight, buffer = torch.rand(4, 4), HostBuffer()
    checkpoint = {"weight": weight, "view": weight[1], "empty": torch.ones(0), "sparse": weight.to_sparse(), "list": []}
    for _ in range(2):
        save_checkpoint(checkpoint, "direct")
        buffer.clear()
        archive = Archive(checkpoint, buffer.copy)
        weight += 1
        checkpoint["list"].append(1)
        save_archive(archive, "later")
        assert Path("later").read_bytes() == Path("direct").read_bytes()


def test_training_goes_on_during_a_write_and_the_older_file_stays_until_it_is_over():
    def look():
        seen.append(saved_steps())
        if len(seen) in (2, 4):
            background.wait_for_background_work()
            seen.append(saved_steps())

    seen = []
    hold_writes()
    fit(*(At("on_train_batch_end", look, nth) for nth in (1, 2, 3, 4)), max_epochs=2)
    assert seen == [[], [], [1], [1], [2], [2]] and saved_steps() == []


@pytest.mark.parametrize("end", [signal_self, raiser(ValueError("the script's"))], ids=["stop", "error"])
def test_the_end_of_a_run_waits_for_the_write(end):
    hold_writes()
    fit(At("on_train_batch_start", end, 3))
    assert len(saved_steps()) == 1 and not list(Path().rglob("*.partial"))
    assert not [thread for thread in threading.enumerate() if "autosave" in thread.name]


def test_an_ordinary_save_and_a_fork_wait_for_the_write():
    def fork():
        assert saved_steps() == []
        assert Fork(saved_steps).result() == [1]

    hold_writes()
    seen = []
    look = At("on_train_epoch_start", lambda: seen.append(saved_steps()), 2)
    fit(At("on_train_batch_end", fork, 2), look, ModelCheckpoint("saved"), enable_checkpointing=True, max_epochs=2)
    assert seen == [[4]]


@pytest.mark.heavy
def test_on_two_ranks_only_rank_0_writes_and_neither_waits_for_it():
    def look():
        assert saved_steps() == []
        assert ("graceful autosave" in [each.name for each in threading.enumerate()]) != torch.distributed.get_rank()
        torch.distributed.barrier()

    hold_writes()
    fit(At("on_train_batch_end", look, 2), strategy="ddp_fork", devices=2)
    assert saved_steps() == []


def test_a_failed_write_is_reported_once_and_removes_nothing():
    def fill_the_disk():
        background.wait_for_background_work()
        os.fsync = raiser(OSError(5, "broken"))

    def look():
        background.wait_for_background_work()
        seen.append(saved_steps())

    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(At("on_train_batch_end", fill_the_disk, 2), *(At("on_train_batch_end", look, nth) for nth in (3, 4)))
    assert seen == [[1], [1]] and sum("An autosave failed" in str(each.message) for each in caught) == 1


def test_with_little_memory_the_save_is_direct():
    seen = []
    autosaves.HostBuffer = lambda: HostBuffer(lambda: 2**28)
    autosaves.save_archive = raiser(AssertionError("written in the background"))
    fit(At("on_train_batch_end", lambda: seen.append(saved_steps()), 3))
    assert seen == [[2]]


def test_the_buffer_is_freed_when_fit_returns():
    def look():
        background.wait_for_background_work()
        seen.append(Path("/proc/self/maps").read_text().count("/dev/zero"))

    seen = []
    gc.disable()
    look()
    fit(At("on_train_batch_end", look, 3))
    look()
    assert seen[0] == seen[2] < seen[1]


def test_the_buffer_is_given_up_when_the_run_needs_the_memory():
    available = [2**30]
    buffer = HostBuffer(lambda: available[0])
    address = buffer.copy(torch.ones(1).untyped_storage()).data_ptr()
    buffer.clear()
    assert buffer.copy(torch.ones(1).untyped_storage()).data_ptr() == address
    available[0] = 2**27
    with pytest.raises(ShortOfMemory):
        buffer.clear()


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/job/task", "job/memory.max": "900", "job/memory.current": "700", "job/task/memory.max": "max"}
        | {"job/memory.stat": "anon 600\ninactive_file 100"},
        {"cgroup": "4:memory:/elsewhere", "memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "600"},
    ],
    ids=["version 2", "version 1 in a container"],
)
def test_a_cgroups_limit_counts(files):
    for name, text in (files | {"meminfo": "MemAvailable: 5000 kB"}).items():
        path = Path({"cgroup": "proc/self", "meminfo": "proc"}.get(name, "sys/fs/cgroup"), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert available_memory(Path()) == 300


@pytest.mark.parametrize("broadcast", [None, lambda batches: batches], ids=["alone", "ranks"])
def test_no_save_is_queued_and_time_spent_waiting_for_one_counts_as_its_pause(broadcast):
    now, saves = [0], []
    schedule = Schedule("auto", broadcast, lambda: now[0])
    for now[0] in range(1, 450):
        schedule.save_if_due(lambda: saves.append(now[0]), is_writing=60 < now[0] < 200)
        if now[0] == 201:
            schedule.add_pause(2)
    assert saves == [60, 200, 400]


@pytest.mark.parametrize("stride", [12, pytest.param(1, marks=pytest.mark.heavy)])
def test_a_kill_at_each_point_of_a_write_leaves_a_checkpoint_that_resumes_exactly(stride):
    def killed_in_the_second_write(nth):
        def trace(frame, event, function):
            name = function.__name__ if event == "c_return" else None
            is_write = name == "write" and next(writes) % 20 == 0  # torch makes several for each tensor
            if (is_write or name in operations) and next(points) == nth:
                signal_self(signal.SIGKILL)

        def traced(*args):
            if "step=2" in args[1]:
                sys.setprofile(trace)  # for the rest of the thread, which goes on to the record and the older file
            save_archive(*args)

        def wait():
            background.wait_for_background_work()

        operations = ("mkdir", "open", "flock", "posix_fadvise", "fsync", "rename", "replace", "remove", "unlink")
        points, writes = itertools.count(), itertools.count()
        autosaves.save_archive = traced
        fit(At("on_train_batch_end", wait, 2), At("on_train_batch_end", wait, 3))

    expected, outcomes = Fork(fit).result(), set()
    for nth in itertools.count(0, stride):
        os.mkdir(directory := os.path.abspath(f"../{Path.cwd().name}-{nth}"))
        os.chdir(directory)
        if Fork(killed_in_the_second_write, nth).wait() == 0:
            break
        outcomes.add(steps := tuple(saved_steps()))
        # It fails if it has more steps to do than the newest file leaves.
        assert Fork(fit, At("on_train_batch_end", raiser(ValueError()), 5 - max(steps))).result() == expected
        assert saved_steps() == []
    assert outcomes == {(1,), (1, 2), (2,)} if stride == 1 else (1,) in outcomes
