import multiprocessing
import signal
import sys
import time

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and `fork`")


class StuckDataset(RandomDataset):
    """Hands out the first sample, and keeps every worker that loads another one forever."""

    def __init__(self):
        super().__init__(32, 16)
        self.stuck = multiprocessing.Semaphore(0)

    def __getitem__(self, index):
        if index > 0:
            self.stuck.release()
            time.sleep(600)
        return super().__getitem__(index)


def _loader(dataset, **kwargs):
    return DataLoader(dataset, num_workers=2, multiprocessing_context="fork", **kwargs)


def _trainer(tmp_path, **hooks):
    limits = {"max_epochs": 1, "limit_train_batches": 1}
    return Trainer(default_root_dir=tmp_path, barebones=True, callbacks=LambdaCallback(**hooks), **limits)


@pytest.mark.parametrize("persistent", [False, True])
def test_stuck_workers_of_all_loaders_share_a_deadline(persistent, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.utilities._workers._SHUTDOWN_SECONDS", 0.1, raising=False)
    dataset, workers, others = StuckDataset(), [], set(multiprocessing.active_children())

    def fail(*_):
        assert all(dataset.stuck.acquire(timeout=60) for _ in range(4))
        workers.extend(set(multiprocessing.active_children()) - others)
        raise ValueError("original")

    loaders = [_loader(dataset, persistent_workers=persistent) for _ in ("train", "val")]
    with pytest.raises(ValueError, match="original") as exc_info:
        _trainer(tmp_path, on_validation_batch_end=fail).fit(BoringModel(), *loaders)
    assert exc_info.value.__context__ is None
    # PyTorch's own last resort is SIGTERM, which a worker answers with status 0
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL] * 4


def test_healthy_workers_exit_and_the_loader_stays_usable(tmp_path):
    workers, others = [], set(multiprocessing.active_children())

    def fail(*_):
        workers.extend(set(multiprocessing.active_children()) - others)
        raise ValueError("original")

    loader = _loader(RandomDataset(32, 4), persistent_workers=True)
    with pytest.raises(ValueError, match="original"):
        _trainer(tmp_path, on_train_batch_end=fail).fit(BoringModel(), loader)
    assert len(workers) == 2
    assert not any(worker.is_alive() or worker.exitcode == -signal.SIGKILL for worker in workers)
    assert len(list(loader)) == 4
    loader._iterator = None  # ends the new workers
