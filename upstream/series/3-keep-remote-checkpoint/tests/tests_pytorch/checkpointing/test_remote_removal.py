import os

import fsspec
import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


@pytest.fixture
def bucket(tmp_path):
    yield tmp_path.name
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def _fit(tmp_path, dirpath, max_steps, ckpt_path=None):
    callback = ModelCheckpoint(dirpath, filename="{step}", every_n_train_steps=1)
    limits = {"max_steps": max_steps, "limit_train_batches": 1, "limit_val_batches": 0}
    trainer = Trainer(default_root_dir=tmp_path, callbacks=callback, logger=False, **limits)
    trainer.fit(BoringModel(), ckpt_path=ckpt_path)


def _files(directory):
    return sorted(os.path.basename(path) for path in fsspec.filesystem("memory").find(directory))


@pytest.mark.parametrize("prefix", ["memory://", "memory:///"])
def test_remote_checkpoint_that_was_resumed_from_is_kept(prefix, bucket, tmp_path):
    _fit(tmp_path, f"memory://{bucket}/run", 2)
    _fit(tmp_path, f"memory://{bucket}/run", 5, ckpt_path=f"{prefix}{bucket}/run/step=2.ckpt")
    assert _files(f"{bucket}/run") == ["step=2.ckpt", "step=5.ckpt"], "the source was removed"


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_remote_checkpoint_of_another_run_is_kept(bucket, tmp_path):
    _fit(tmp_path, f"memory://{bucket}/run10", 2)
    # the copy's state still names the original as the one to replace
    fsspec.filesystem("memory").get_file(f"{bucket}/run10/step=2.ckpt", str(tmp_path / "copy.ckpt"))
    _fit(tmp_path, f"memory://{bucket}/run1/", 5, ckpt_path=tmp_path / "copy.ckpt")
    assert _files(f"{bucket}/run10") == ["step=2.ckpt"], "the source was removed"
    assert _files(f"{bucket}/run1") == ["step=5.ckpt"]
