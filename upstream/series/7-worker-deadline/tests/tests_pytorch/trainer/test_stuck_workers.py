import multiprocessing.util
import os
import signal
import sys
import time

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and `fork`")


@pytest.fixture(autouse=True)
def _new_sigchld_handler(monkeypatch):
    # PyTorch installs its handler only once, and the teardown of an earlier run has removed it
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)


@pytest.fixture
def short_deadline(monkeypatch):
    if module := sys.modules.get("lightning.pytorch.utilities._workers"):
        monkeypatch.setattr(module, "_EXIT_SECONDS", 0.1)


@pytest.fixture(params=["plain", "stateful"])
def loader_class(request):
    if request.param == "plain":
        return DataLoader
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


class StuckDataset(RandomDataset):
    """Hands out the first sample, and keeps every worker that loads another one."""

    def __init__(self, start_method):
        super().__init__(32, 16)
        self.stuck = multiprocessing.get_context(start_method).Semaphore(0)

    def __getitem__(self, index):
        if index > 0:
            self.stuck.release()
            time.sleep(600)
        return super().__getitem__(index)

    def wait_until_stuck(self, count):
        assert all(self.stuck.acquire(timeout=120) for _ in range(count))


def _fail(tmp_path, hook, *loaders, wait=lambda: None):
    """Ends a fit with an error in ``hook``, and returns the trainer and the workers that were running."""
    workers, others = [], set(multiprocessing.active_children())

    def fail(*_):
        if not workers:
            wait()
            workers.extend(set(multiprocessing.active_children()) - others)
            raise ValueError("original")

    limits = {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": len(loaders) - 1}
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, callbacks=LambdaCallback(**{hook: fail}), **limits)
    with pytest.raises(ValueError, match="original"):
        trainer.fit(BoringModel(), *loaders)
    return trainer, workers


def _assert_killed(workers, count):
    # PyTorch's own last resort is SIGTERM, which a worker answers with status 0
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL] * count, "the workers had no shared deadline"


@pytest.mark.usefixtures("short_deadline")
@pytest.mark.parametrize("persistent", [False, True])
def test_stuck_workers_of_all_loaders_share_a_deadline(loader_class, persistent, tmp_path):
    dataset = StuckDataset("fork")
    options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    loaders = [loader_class(dataset, **options) for _ in ("train", "val")]
    _, workers = _fail(tmp_path, "on_validation_batch_end", *loaders, wait=lambda: dataset.wait_until_stuck(4))
    _assert_killed(workers, 4)


@pytest.mark.usefixtures("short_deadline")
def test_stuck_spawned_persistent_workers(tmp_path):
    dataset = StuckDataset("spawn")
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True, multiprocessing_context="spawn")
    _, workers = _fail(tmp_path, "on_train_batch_end", loader, wait=lambda: dataset.wait_until_stuck(2))
    _assert_killed(workers, 2)


@pytest.mark.usefixtures("short_deadline")
def test_workers_end_while_the_traceback_holds_their_iterator(tmp_path):
    dataset, workers, others = StuckDataset("fork"), [], set(multiprocessing.active_children())

    def sampler():
        yield from (0, 1)
        # the loader asks for this index from inside `next`
        dataset.wait_until_stuck(1)
        workers.extend(set(multiprocessing.active_children()) - others)
        raise ValueError("original")

    loader = DataLoader(dataset, sampler=sampler(), num_workers=1, multiprocessing_context="fork")
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, limit_val_batches=0)
    with pytest.raises(ValueError, match="original") as exc_info:
        trainer.fit(BoringModel(), loader)
    _assert_killed(workers, 1)
    assert "_next_data" in [entry.name for entry in exc_info.traceback]


def _abort_at_exit(worker_id):
    multiprocessing.util.Finalize(None, _abort, exitpriority=100)


def _abort():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def test_spawned_persistent_worker_that_aborts_at_exit_hides_nothing(tmp_path):
    """Test that the failure of #21703 does not come back with the explicit shutdown."""
    options = {"persistent_workers": True, "multiprocessing_context": "spawn", "worker_init_fn": _abort_at_exit}
    _, workers = _fail(tmp_path, "on_train_batch_end", DataLoader(RandomDataset(32, 4), num_workers=1, **options))
    assert [worker.exitcode for worker in workers] == [-signal.SIGABRT]


def test_healthy_workers_exit_and_the_loaders_stay_usable(loader_class, tmp_path):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loaders = [loader_class(RandomDataset(32, 4), **options) for _ in ("train", "val")]
    trainer, workers = _fail(tmp_path, "on_validation_batch_end", *loaders)
    assert [worker.exitcode for worker in workers] == [0] * 4, "workers were left running"

    trainer.fit_loop.max_epochs = 3
    trainer.fit(BoringModel(), *loaders)
    assert trainer.current_epoch == 3
