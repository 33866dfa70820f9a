import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from lightning_graceful import configure, last_report
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from support.jobs import output, signal_group, signal_self, wait_for
from support.training import At, Model, Rows, Stuck, is_waiting_for_a_batch, loader, make_trainer, workers


def fates(trainer):
    return [worker.fate for worker in last_report(trainer).workers]


def signal_when_stuck(rows, count):
    threading.Thread(target=lambda: (rows.await_workers(count), signal_group(signal.SIGINT)), daemon=True).start()


@pytest.mark.short
@pytest.mark.parametrize("count", [4, 1, 10])
def test_deadlocked_workers_are_killed_and_need_no_second_press(count):
    configure(worker_timeout=0.2)
    rows, tempfile.tempdir = Stuck(first=4), tempfile.mkdtemp(dir="/tmp")
    trainer = make_trainer(At("on_train_batch_end", partial(signal_when_stuck, rows, count), nth=4))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), DataLoader(rows, num_workers=count))
    assert fates(trainer) == ["killed"] * count and not workers()
    assert not last_report(trainer).workers_left_in_time and last_report(trainer).checkpoint
    assert [str(path) for path in Path(tempfile.tempdir).glob("pymp-*")] == [multiprocessing.util.get_temp_dir()]
    shutil.rmtree(tempfile.tempdir)


@pytest.mark.parametrize("place", ["accumulation", "validation", "end of epoch", "dataloader_iter"])
@pytest.mark.sampled(every=2)
def test_a_stuck_worker_holds_up_no_stop(place):
    class OwnFetching(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    configure(worker_timeout=0.2)
    rows, model = Stuck(first=4), OwnFetching() if place == "dataloader_iter" else Model()
    stuck, hook = (
        DataLoader(rows, num_workers=4),
        "on_validation_batch_end" if place == "validation" else "on_train_batch_end",
    )
    options = {"accumulation": {"accumulate_grad_batches": 3}, "end of epoch": {"limit_train_batches": 4}}
    trainer = make_trainer(At(hook, partial(signal_when_stuck, rows, 4), nth=4), **options.get(place, {}))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, *([loader(), stuck] if place == "validation" else [stuck]))
    assert not workers() and (place == "dataloader_iter" or last_report(trainer).checkpoint)


@pytest.mark.short
def test_a_worker_that_gets_stuck_while_handing_a_batch_over():
    """The batch is in the queue, but its tensors have to be fetched from a worker that now holds its GIL for good."""

    def stick_after_sending():
        results = next(item for item in gc.get_objects() if type(item) is _MultiProcessingDataLoaderIter)._data_queue
        wait_for(lambda: not results.empty())
        rows.await_workers(1)
        threading.Thread(target=lambda: (wait_for(is_waiting_for_a_batch), signal_group(signal.SIGINT))).start()

    rows = Stuck(first=2)
    trainer = make_trainer(At("on_train_batch_end", stick_after_sending))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), DataLoader(rows, num_workers=1))
    assert fates(trainer) == ["killed"] and last_report(trainer).checkpoint.endswith("step=1.ckpt")


def test_index_queues_that_are_full_end_quietly():
    configure(worker_timeout=0.1)
    rows = Stuck(first=1, length=10**6)
    batches = [[0], *(list(range(1, 100_000)) for _ in range(4))]
    trainer = make_trainer(At("on_train_batch_end", lambda: (rows.await_workers(1), signal_self())))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Model(), DataLoader(rows, batch_sampler=batches, num_workers=1, prefetch_factor=4))
    wait_for(lambda: threading.active_count() == 1, 5)
    assert fates(trainer) == ["killed"] and "Traceback" not in output()


class Large(Rows):
    def __init__(self):
        super().__init__(64)
        self.made = multiprocessing.Semaphore(0)

    def __getitem__(self, index):
        self.made.release()
        return super().__getitem__(index), "x" * 2**24


class TakesPairs(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.short
@pytest.mark.parametrize("handler", [None, signal.default_int_handler], ids=["protected", "unprotected"])
@pytest.mark.forks
def test_workers_blocked_on_full_queues_leave_by_themselves(handler):
    def when_full():
        for _ in range(9):
            assert rows.made.acquire(timeout=60)
        signal_group(signal.SIGINT)

    configure(worker_timeout=60)
    rows, init = Large(), handler and (lambda _: signal.signal(signal.SIGINT, handler))
    trainer = make_trainer(At("on_train_batch_end", when_full))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(TakesPairs(), DataLoader(rows, num_workers=4, worker_init_fn=init))
    assert last_report(trainer).workers_left_in_time and len(fates(trainer)) == 4
    assert handler or fates(trainer) == ["left"] * 4


def test_the_pin_memory_thread_is_stopped():
    """There may be no accelerator, so torch is told that there is one, and pinning does nothing."""
    torch.cuda.is_available, torch.cuda.current_device, torch.cuda.set_device = lambda: True, int, str
    torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all = list, len
    if hasattr(torch, "accelerator"):
        vars(torch.accelerator).update(is_available=lambda: True, current_device_index=int, set_device_index=str)
    torch.utils.data._utils.pin_memory.pin_memory = lambda data, device=None: data
    threads = []

    def stop():
        threads.extend(thread for thread in threading.enumerate() if "pin_memory" in thread.name)
        signal_group(signal.SIGINT)

    configure(worker_timeout=60)
    trainer = make_trainer(At("on_train_batch_end", stop))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(TakesPairs(), DataLoader(Large(), num_workers=2, pin_memory=True))
    assert [thread.is_alive() for thread in threads] == [False] and fates(trainer) == ["left"] * 2
    assert "Traceback" not in output()


@pytest.mark.forks
def test_a_normal_epoch_end_keeps_torchs_patience():
    class Slow(Rows):
        def __getitem__(self, index):
            if index == 1:
                Path("began").touch()
                time.sleep(1)
                Path("finished").touch()
            return super().__getitem__(index)

    configure(worker_timeout=0)
    trainer = make_trainer(
        At("on_train_batch_end", lambda: wait_for(Path("began").exists)), limit_train_batches=1, max_epochs=1
    )
    trainer.fit(Model(), DataLoader(Slow(), num_workers=1))
    assert Path("finished").exists() and not workers()


def test_a_stuck_worker_is_still_ended_at_a_normal_end():
    rows = Stuck(first=1)
    trainer = make_trainer(
        At("on_train_batch_end", partial(rows.await_workers, 1)), limit_train_batches=1, max_epochs=1
    )
    trainer.fit(Model(), DataLoader(rows, num_workers=1))
    wait_for(lambda: not workers(), 5)
    assert last_report(trainer).reason == "finished" and "Exception ignored" not in output()


@pytest.mark.heavy
def test_nothing_leaks_over_50_stopped_fits():
    pids = set()

    def stop_one(number):
        trainer = make_trainer(At("on_train_batch_end", signal_self))
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(Model(), loader(64, num_workers=2, persistent_workers=number % 2 == 0))
        pids.update(worker.pid for worker in last_report(trainer).workers)

    def usage():
        gc.collect()
        segments = [path for pid in (os.getpid(), *pids) for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
        return threading.active_count(), psutil.Process().num_fds(), segments, workers()

    stop_one(0)
    wait_for(lambda: threading.active_count() == 1, 5)
    before = usage()
    for number in range(50):
        stop_one(number)
    wait_for(lambda: threading.active_count() == 1, 5)
    assert usage() == before and len(pids) > 50
