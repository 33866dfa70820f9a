import os
import resource
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from lightning_fabric.utilities.cloud_io import get_filesystem
from lightning_graceful import last_report
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from support.jobs import Fork, free_port, python, signal_self, wait_for
from support.training import At, Model, loader, make_trainer, weights

pytestmark = pytest.mark.short


def trained():
    trainer = make_trainer(max_epochs=1, enable_checkpointing=False)
    trainer.fit(Model(width=4096), loader())
    return trainer


@pytest.mark.fault
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("temporary", ["/dev/shm", "."], ids=["other filesystem", "same filesystem"])
def test_a_signal_at_every_file_operation_leaves_a_whole_file(temporary, signum):
    def save_until(nth):
        def trace(frame, event, function):
            if event == "c_return" and function.__name__ in ("open", "write", "rename", "replace", "sendfile", "close"):
                operations.append(function)
                if len(operations) == nth:
                    signal_self(signum)

        operations = []
        sys.setprofile(trace)
        trainer.save_checkpoint("last.ckpt")
        sys.setprofile(None)
        Path("finished").touch()

    trainer = trained()
    trainer.save_checkpoint("last.ckpt")
    with tempfile.TemporaryDirectory(dir=temporary) as tempfile.tempdir:
        assert (os.stat(tempfile.tempdir).st_dev != os.stat(".").st_dev) == (temporary != ".")
        for nth in range(1, 100):
            Fork(save_until, nth).wait()
            assert torch.load("last.ckpt")["global_step"] == 4
            if Path("finished").exists():
                break
    assert 2 < nth < 99


@pytest.mark.fault
def test_a_full_disk_is_an_error_that_names_the_path():
    trainer = trained()
    trainer.save_checkpoint("last.ckpt")
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match=r"last\.ckpt"):
        trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt")["global_step"] == 4 and os.listdir() == ["last.ckpt"]


@pytest.mark.fault(since="2.5")
def test_a_denied_permission_is_an_error_that_names_the_path():
    trained().save_checkpoint("imports.ckpt")  # nothing can be imported once the user has changed
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o555)
        user = os.geteuid()
        trainer = make_trainer(At("on_train_epoch_end", lambda: os.seteuid(user or 65534)), ModelCheckpoint(directory))
        try:
            with pytest.raises(PermissionError, match=f"{directory}/epoch=0-step=4.ckpt"):
                trainer.fit(Model(), loader())
        finally:
            os.seteuid(user)
    assert trainer.interrupted


def test_s3():
    port = free_port()
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    server = python("-m", "moto.server", "-H", "127.0.0.1", "-p", port)
    try:
        wait_for(lambda: "Running on" in server.printed(), what="the moto server")
        s3 = fsspec.filesystem("s3")
        s3.mkdir("runs")

        def train(stop_at, resume=None, directory="s3://runs/saved"):
            torch.manual_seed(stop_at if resume else 0)
            model, stop = Model(), At("on_train_batch_end", signal_self, stop_at)
            trainer = make_trainer(
                stop, ModelCheckpoint(directory, save_top_k=0), logger=CSVLogger("s3://runs", version=0)
            )
            with suppress(KeyboardInterrupt):
                trainer.fit(model, loader(shuffle=True), ckpt_path=resume)
            return trainer, weights(model)

        train(2)
        trainer, _ = train(3, "last")
        assert last_report(trainer).checkpoint == "s3://runs/saved/interrupted-epoch=1-step=5.ckpt"
        assert s3.ls("runs/saved", refresh=True) == ["runs/saved/interrupted-epoch=1-step=5.ckpt"]
        assert yaml.safe_load(s3.cat("runs/lightning_logs/version_0/shutdown.yaml"))["step"] == 5
        assert train(99, "last")[1] == train(99, directory="local")[1]

        def refuse(**kwargs):
            raise PermissionError("Access Denied")

        trainer.save_checkpoint("s3://runs/kept.ckpt")
        before = s3.cat("runs/kept.ckpt")
        get_filesystem("s3://runs").s3.meta.events.register("before-send.s3.PutObject", refuse)
        with pytest.raises(PermissionError, match=r"s3://runs/kept\.ckpt"):
            trainer.save_checkpoint("s3://runs/kept.ckpt")
        assert s3.cat("runs/kept.ckpt") == before
    finally:
        server.signal(signal.SIGKILL)
        server.wait()
