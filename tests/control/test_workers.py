import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import last_report
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from support.jobs import Fork, members, output, own_group, signal_child, signal_group, wait_for
from support.marks import heavy, heavy_among
from support.training import At, Model, Rows, Stream, loader, make_trainer, workers


def assert_clean_interrupt(trainer, data, **kwargs):
    model = Model()
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.fit(model, data, **kwargs)
    assert model.calls["on_train_end"] == model.calls["on_train_start"] and not workers()
    assert "Exception ignored" not in output() and "Traceback" not in output()
    assert {step.outcome for step in last_report(trainer).steps} == {"done"}
    return caught.value


@pytest.mark.short
@pytest.mark.parametrize("side", ["after_in_parent", "before", "after_in_child"])
@pytest.mark.parametrize("nth", [15, 1])
@pytest.mark.fault("Exception ignored")
@pytest.mark.sampled(every=3)
@pytest.mark.forks
def test_a_group_sigint_while_ten_workers_are_forked(nth, side):
    forks, group = [], own_group()
    os.register_at_fork(**{side: lambda: len(forks) == nth and os.killpg(group, signal.SIGINT)})
    os.register_at_fork(before=lambda: forks.append(None))
    assert assert_clean_interrupt(make_trainer(max_epochs=3), loader(80, num_workers=10)).__cause__ is None


@pytest.mark.heavy
def test_workers_leave_by_themselves_when_sigterm_has_ended_their_fork_server():
    def end_the_server(*_):
        (server,) = {psutil.Process(child.pid).parent() for child in multiprocessing.active_children()}
        signal_group(signal.SIGTERM)
        wait_for(lambda: server.status() == psutil.STATUS_ZOMBIE)

    trainer = make_trainer(pl.callbacks.LambdaCallback(on_train_batch_end=end_the_server))
    with pytest.raises(SystemExit):
        trainer.fit(Model(), loader(64, num_workers=1, multiprocessing_context="forkserver"))
    assert [worker.fate for worker in last_report(trainer).workers] == ["left"]


class Module(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(64, num_workers=2)


DATA = {
    "persistent": lambda: loader(64, num_workers=2, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(64), 4, num_workers=2),
    "several": lambda: [loader(64, num_workers=2), loader(32, num_workers=1)],
    "combined": lambda: CombinedLoader([loader(64, num_workers=1), loader(64, num_workers=2)], "min_size"),
    "datamodule": Module,
    "stateful": lambda: StatefulDataLoader(Rows(64), 4, num_workers=2),
    "stateful persistent": lambda: StatefulDataLoader(Stream(64), 4, num_workers=2, persistent_workers=True),
    "spawn": lambda: loader(64, num_workers=1, multiprocessing_context="spawn"),
    "forkserver": lambda: loader(64, num_workers=1, multiprocessing_context="forkserver"),
}


@pytest.mark.parametrize("data", heavy_among(DATA, "forkserver"))
@pytest.mark.sampled(every=3)
def test_a_sigint_to_the_group_or_to_one_worker(data):
    def to_one_worker():
        printed = output().count("Ctrl+C")
        signal_child(workers()[0].pid, signal.SIGINT)
        wait_for(lambda: output().count("Ctrl+C") > printed, 10)

    data = DATA[data]()
    for send in (partial(signal_group, signal.SIGINT), to_one_worker):
        trainer = make_trainer(At("on_train_batch_end", send, nth=3))
        assert assert_clean_interrupt(trainer, data).__cause__ is None
        assert trainer.global_step == 3
        assert "already dead" not in {worker.fate for worker in last_report(trainer).workers}


class SignalsWhenUnpickled(Rows):
    def __setstate__(self, state):
        vars(self).update(state)
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("method", ["spawn", *heavy("forkserver")])
def test_a_sigint_to_a_worker_that_is_still_starting(method):
    data = DataLoader(SignalsWhenUnpickled(4000), num_workers=1, multiprocessing_context=method)
    assert assert_clean_interrupt(make_trainer(), data).__cause__ is None
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:
        assert pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])) == set()


class SlowToUnpickle(Rows):
    def __setstate__(self, state):
        Path("worker").write_text(str(os.getpid()))
        signal_group(signal.SIGTERM)
        time.sleep(600)


@pytest.mark.heavy
def test_a_starting_worker_is_ended_although_its_fork_server_has_died():
    data = DataLoader(SlowToUnpickle(), num_workers=1, multiprocessing_context="forkserver")
    with pytest.raises(SystemExit):
        make_trainer().fit(Model(), data)
    wait_for(lambda: int(Path("worker").read_text()) not in [process.pid for process in members(os.getpid())], 10)


@pytest.mark.heavy
def test_a_closed_terminal_spares_the_resource_tracker_of_spawned_workers():
    trackers = []

    def hang_up():
        trackers.append(multiprocessing.resource_tracker._resource_tracker._pid)
        signal_group(signal.SIGHUP)

    trainer = make_trainer(At("on_train_batch_end", hang_up))
    with pytest.raises(SystemExit, match="129"):
        trainer.fit(Model(), loader(4000, num_workers=1, multiprocessing_context="spawn"))
    assert os.waitpid(trackers[0], os.WNOHANG) == (0, 0)


def reset_handler(handler, worker_id):
    signal.signal(signal.SIGINT, handler)


class Signalling(Rows):
    """A worker signals itself in the fourth batch. Workers run ahead of training, so it waits for ``release``."""

    def __init__(self, signum):
        super().__init__(4000)
        self.signum, self.is_released = signum, multiprocessing.RawValue("b")

    def release(self):
        self.is_released.value = True

    def __getitem__(self, index):
        if index == 12:
            wait_for(lambda: self.is_released.value)
            signal.raise_signal(self.signum)
        return super().__getitem__(index)


@pytest.mark.short
@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.default_int_handler])
@pytest.mark.fault("DataLoader worker")
def test_a_worker_dead_of_sigint_is_a_keyboard_interrupt(handler):
    def let_one_die():
        rows.release()
        wait_for(lambda: len(workers()) < 2)

    rows = Signalling(signal.SIGINT)
    data = DataLoader(rows, 4, num_workers=2, worker_init_fn=partial(reset_handler, handler))
    trainer = make_trainer(At("on_train_batch_start", let_one_die))
    assert_clean_interrupt(trainer, data)
    assert "already dead" in {worker.fate for worker in last_report(trainer).workers}


@pytest.mark.forks
def test_torchs_error_is_the_cause():
    data = loader(4000, num_workers=2, worker_init_fn=partial(reset_handler, signal.SIG_DFL))

    def kill_one():
        signal_child(workers()[0].pid, signal.SIGINT)
        wait_for(lambda: "Ctrl+C" in output(), 10)

    trainer = make_trainer(At("on_before_backward", kill_one, nth=3))
    assert type(assert_clean_interrupt(trainer, data).__cause__) is RuntimeError
    assert trainer.global_step == 3 and last_report(trainer).checkpoint


@pytest.mark.short
@pytest.mark.heavy
def test_workers_older_than_the_run():
    data = loader(400, num_workers=2, persistent_workers=True)
    list(data)

    def interrupt():
        signal_group(signal.SIGINT)
        wait_for(lambda: not workers())

    assert_clean_interrupt(make_trainer(At("on_train_batch_end", interrupt), accumulate_grad_batches=50), data)
    assert len(list(data)) == 100


@pytest.mark.short
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSEGV])
@pytest.mark.forks
def test_a_worker_dead_of_anything_else_stays_torchs_error(signum):
    def await_the_error():
        rows.release()
        wait_for(lambda: False, 30, "torch's SIGCHLD handler to raise")

    for _ in range(2):  # stock Lightning loses torch's SIGCHLD handler after the first run
        model, rows = Model(), Signalling(signum)
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            make_trainer(At("on_train_batch_start", await_the_error)).fit(model, DataLoader(rows, 4, num_workers=2))
        assert model.calls["on_train_end"] == 1 and not workers()


def test_a_worker_that_dies_during_shutdown_raises_nothing():
    def kill_one():
        signal_child(workers()[0].pid, signal.SIGKILL)
        wait_for(lambda: len(workers()) == 1)

    trainer = make_trainer(At("on_train_batch_end", partial(signal_group, signal.SIGINT)), At("on_exception", kill_one))
    assert_clean_interrupt(trainer, loader(64, num_workers=2))
    assert sorted(worker.fate for worker in last_report(trainer).workers) == ["already dead", "left"]


class Labelled(Rows):
    def __getitem__(self, index):
        return torch.full((4,), float(index)), index


@pytest.mark.short
def test_a_hook_can_iterate_a_persistent_loader_of_the_run():
    validation, seen = loader(num_workers=2, persistent_workers=True), []
    hook = At("on_train_epoch_end", lambda: seen.extend(row for batch in validation for row in batch[:, 0].tolist()))
    make_trainer(hook).fit(Model(), loader(), validation)
    assert seen == list(range(16)) and hook.calls["on_validation_batch_end"] == 8


@pytest.mark.short
def test_500_batches_arrive_whole_and_in_order():
    seen = []

    class Checking(Model):
        def training_step(self, batch, batch_idx):
            signal.alarm(5)  # its default action ends the job
            rows, labels = batch
            assert (rows == labels[:, None]).all()
            seen.extend(labels.tolist())

    make_trainer(max_epochs=1).fit(Checking(), DataLoader(Labelled(2000), 4, num_workers=4))
    signal.alarm(0)
    assert seen == list(range(2000))


class Blocked(Rows):
    def __getitem__(self, index):
        Path(f"blocked{get_worker_info().id}").touch()
        time.sleep(600)


@pytest.mark.parametrize("method", ["fork", "thread"])
@pytest.mark.fault("processes were left behind")
def test_workers_follow_a_parent_that_is_killed(method):
    def fit():
        make_trainer().fit(Model(), DataLoader(Blocked(), num_workers=2))

    job = Fork(fit if method == "fork" else lambda: ThreadPoolExecutor().submit(fit).result())
    wait_for(lambda: len(list(Path().glob("blocked*"))) == 2)
    job.signal(signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL  # which also checks that nothing is left


def test_a_worker_that_outlives_the_run_can_still_be_terminated():
    kept = []
    make_trainer(At("on_train_start", lambda: kept.append(iter(loader(num_workers=1))))).fit(Model(), loader())
    next(kept[0])
    (worker,) = workers()
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0
