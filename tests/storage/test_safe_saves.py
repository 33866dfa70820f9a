import errno
import fcntl
import io
import itertools
import os
import re
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from fsspec.implementations.dirfs import DirFileSystem
from lightning_fabric.utilities.cloud_io import get_filesystem
from lightning_graceful import last_report
from lightning_graceful.storage.peek import peek
from lightning_graceful.storage.sharded import replacing_directory
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from support.jobs import Fork, free_port, python, signal_self, wait_for
from support.training import At, Model, loader, make_trainer, raiser, weights

pytestmark = pytest.mark.short


def save(checkpoint, path):
    make_trainer().strategy.save_checkpoint(checkpoint, path if "://" in path else os.path.abspath(path))


def trained():
    trainer = make_trainer(max_epochs=1, enable_checkpointing=False)
    trainer.fit(Model(width=4096), loader())
    return trainer


@pytest.mark.fault(r'torch\.load\("last')
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_at_every_file_operation_leaves_a_whole_file(signum):
    def save_until(nth):
        def trace(frame, event, function):
            name = function.__name__ if event == "c_return" else None
            is_write = name == "write" and next(writes) % 50 == 0  # torch makes several for each tensor
            if is_write or name in ("open", "flock", "chmod", "fsync", "rename", "replace", "sendfile", "close"):
                operations.append(function)
                if len(operations) == nth:
                    signal_self(signum)

        operations, writes = [], itertools.count()
        sys.setprofile(trace)
        trainer.save_checkpoint("last.ckpt")
        sys.setprofile(None)
        Path("finished").touch()

    trainer = trained()
    trainer.save_checkpoint("last.ckpt")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tempfile.tempdir:
        assert os.stat(tempfile.tempdir).st_dev != os.stat(".").st_dev
        for nth in range(1, 100):
            assert Fork(save_until, nth).wait() in (0, -signal.SIGKILL)
            assert torch.load("last.ckpt")["global_step"] == 4
            if Path("finished").exists():
                break
    assert 2 < nth < 99
    assert all(path.stat().st_size == 0 for path in Path().glob(".*.partial"))


@pytest.mark.fault("Regex pattern did not match")
def test_a_full_disk_is_an_error_that_names_the_path():
    trainer = trained()
    trainer.save_checkpoint("last.ckpt")
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match=r"last\.ckpt"):
        trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt")["global_step"] == 4 and os.listdir() == ["last.ckpt"]


@pytest.mark.fault("DID NOT RAISE", since="2.5")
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


@pytest.mark.fault("- before < 20e6")
def test_a_save_makes_no_copy_in_memory():
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    save({"weight": torch.ones(1)}, "a.ckpt")  # the peak also counts the libraries' code that a first save pages in
    checkpoint = {"weight": torch.ones(25_000_000)}
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    save(checkpoint, "a.ckpt")
    assert peak() - before < 20e6
    assert torch.load("a.ckpt", mmap=True)["weight"].sum() == pytest.approx(25e6)


@pytest.mark.fault("assert calls ==")
def test_the_content_reaches_the_disk_before_the_name_does():
    calls = []
    for name, describe in {"fsync": lambda fd: os.fstat(fd).st_ino, "replace": lambda *_: "replace"}.items():
        call = getattr(os, name)
        setattr(os, name, lambda *args, call=call, describe=describe: calls.append(describe(*args)) or call(*args))
    save({}, "a.ckpt")
    assert calls == [os.stat("a.ckpt").st_ino, "replace", os.stat(".").st_ino]


def test_a_new_file_follows_the_umask():
    os.umask(0o027)
    save({}, "a.ckpt")
    assert stat.filemode(os.stat("a.ckpt").st_mode) == "-rw-r-----"


@pytest.mark.fault("found.st_uid", since="2.5")
def test_a_replaced_file_keeps_its_mode_and_owner():
    save({"life": 1}, "a.ckpt")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("a.ckpt", *owner)
    os.chmod("a.ckpt", 0o604)
    save({"life": 2}, "a.ckpt")
    found = os.stat("a.ckpt")
    assert (stat.filemode(found.st_mode), found.st_uid, found.st_gid) == ("-rw----r--", *owner)
    assert torch.load("a.ckpt") == {"life": 2}


def test_a_pipe_is_written_to_and_a_link_to_a_file_is_replaced():
    os.mkfifo("pipe")
    os.symlink("pipe", "link to pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for path in ("pipe", "link to pipe"):
        save({"to": path}, path)
        assert torch.load(io.BytesIO(os.read(reader, 2**16))) == {"to": path} and Path(path).is_fifo()
    save({"is": "best"}, "best.ckpt")
    os.symlink("best.ckpt", "last.ckpt")
    save({"is": "last"}, "last.ckpt")
    assert [torch.load(f"{name}.ckpt")["is"] for name in ("best", "last")] == ["best", "last"]
    with pytest.raises(IsADirectoryError, match=os.getcwd()):
        save({}, os.getcwd())


@pytest.mark.parametrize("code", [errno.EXDEV, errno.EBUSY, errno.ENOSYS, errno.EACCES])
def test_where_renaming_is_refused_the_file_is_written_in_place(code):
    save({"life": 1}, "a.ckpt")
    os.replace = os.rename = raiser(OSError(code, os.strerror(code)))
    os.chmod = raiser(PermissionError("not permitted"))
    save({"life": 2}, "a.ckpt")
    assert torch.load("a.ckpt") == {"life": 2} and os.listdir() == ["a.ckpt"]


def test_a_writable_file_in_a_directory_that_is_not():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        save({"life": 1}, path := f"{directory}/a.ckpt")
        os.chmod(path, 0o666)
        os.chmod(directory, 0o555)
        os.seteuid((user := os.geteuid()) or 65534)
        save({"life": 2}, path)
        os.seteuid(user)
        assert torch.load(path) == {"life": 2}


class Pickled:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


@pytest.mark.parametrize("error", [TypeError("cannot pickle"), RuntimeError("cannot pickle"), KeyboardInterrupt()])
def test_an_error_that_is_not_the_disks_stays_what_it_is(error):
    save({"life": 1}, "a.ckpt")
    try:
        raise OSError("what the run failed with")
    except OSError:
        with pytest.raises(type(error)) as caught:
            save({"life": Pickled(raiser(error))}, "a.ckpt")
    assert caught.value is error and torch.load("a.ckpt") == {"life": 1} and os.listdir() == ["a.ckpt"]


def test_a_mount_that_neither_renames_nor_deletes_gets_no_staged_file():
    os.rename = os.replace = raiser(OSError(errno.ENOSYS, "not implemented"))
    os.unlink = os.remove = raiser(OSError(errno.EPERM, "not permitted"))
    for life in (1, 2):
        save({"life": life}, "a.ckpt")
    with pytest.raises(TypeError):
        save({"life": Pickled(raiser(TypeError("cannot pickle")))}, "a.ckpt")
    assert torch.load("a.ckpt") == {"life": 2} and os.listdir() == ["a.ckpt"]


def test_the_lock_is_on_the_descriptor_that_writes_and_lasts_until_the_rename():
    locked, synced, flock, replace = [], [], fcntl.flock, os.replace

    def replace_if_locked(old, new):
        with open(old) as file, pytest.raises(BlockingIOError):
            flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        replace(old, new)

    fcntl.flock = lambda descriptor, how: locked.append(descriptor) or flock(descriptor, how)
    os.fsync, os.replace = synced.append, replace_if_locked
    save({}, "a.ckpt")
    assert locked[0] == synced[0]


@pytest.fixture
def volume(tmp_path_factory):
    """A directory with room for 3 MB."""
    path = tmp_path_factory.mktemp("volume")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "none", path], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_volume_with_room_for_one_checkpoint(volume):
    for life, floats in enumerate([500_000, 500_000, 700_000]):
        save({"life": life, "weight": torch.zeros(floats)}, path := f"{volume}/a.ckpt")
    with pytest.raises(OSError, match="No space"):
        save({"life": 3, "weight": torch.zeros(900_000)}, path)
    assert torch.load(path)["life"] == 2 and os.listdir(volume) == ["a.ckpt"]


def save_sharded(life, before_the_last_part=lambda: None):
    import torch.distributed.checkpoint as dcp

    with replacing_directory(Path("a.ckpt").absolute()) as path, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that there is only one process
        dcp.save({"weight": torch.ones(1)}, checkpoint_id=path)
        before_the_last_part()
        torch.save({"life": life}, path / "meta.pt")


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EROFS, errno.EINVAL])
def test_a_failed_sync_is_a_failed_save_unless_the_mount_does_not_sync(code):
    save({"life": 1}, "file.ckpt")
    save_sharded(1)
    broken = raiser(OSError(code, os.strerror(code)))
    is_supported = code != errno.EINVAL
    with pytest.raises(OSError, match=os.strerror(code)) if is_supported else nullcontext():
        save_sharded(2, before_the_last_part=lambda: setattr(os, "fsync", broken))
    with pytest.raises(OSError, match=os.strerror(code)) if is_supported else nullcontext():
        save({"life": 2}, "file.ckpt")
    assert torch.load("file.ckpt") == torch.load("a.ckpt/meta.pt") == {"life": 1 if is_supported else 2}
    assert sorted(os.listdir()) == ["a.ckpt", "file.ckpt"]


@pytest.mark.parametrize("most_files", [0, 1])
def test_a_bucket_that_does_not_rename_a_sharded_directory(most_files):
    def rename(old, new, original=os.rename):
        if os.path.isdir(old) and len(os.listdir(old)) > most_files:
            raise OSError(errno.EMFILE, "Too many open files")
        original(old, new)

    os.rename = rename
    for life in (1, 2):
        save_sharded(life)
    assert peek("a.ckpt") == {"life": 2} and os.listdir() == ["a.ckpt"]


def test_a_killed_runs_staged_file_is_cleared_and_a_living_ones_is_not():
    def save_and(action, name):
        os.fsync = lambda _: action()
        save({"by": name}, name)

    def staged():
        return {path.name for path in Path().glob(".*.partial")}

    def pause():
        Path("paused").touch()
        wait_for(Path("go on").exists)

    living = Fork(save_and, pause, "living.ckpt")
    wait_for(Path("paused").exists)
    (alive,) = staged()
    os.utime(alive, (0, 0))
    assert Fork(save_and, lambda: signal_self(signal.SIGKILL), "killed.ckpt").wait() == -signal.SIGKILL
    assert len(staged()) == 2
    # Another node's lock may be invisible here, so only age counts. 0.1.0's names have no node in them.
    fresh, kept = f".00000000-{'a' * 32}.partial", ".mine.partial"
    for name in (fresh, kept, f".00000000-{'b' * 32}.partial", f".{'c' * 32}.partial"):
        Path(name).write_text("content")
        os.utime(name, None if name == fresh else (0, 0))
    save({}, "next.ckpt")
    assert staged() == {alive, fresh, kept}
    Path("go on").touch()
    living.result()
    assert torch.load("living.ckpt") == {"by": "living.ckpt"}


@pytest.mark.parametrize("refusal", [FileExistsError(), ValueError("550"), None], ids=["DBFS", "FTP", "WebHDFS"])
def test_a_store_that_does_not_rename_onto_an_existing_file(refusal):
    class Store(DirFileSystem):
        protocol = "store"

        def __init__(self):
            super().__init__(os.getcwd(), fsspec.filesystem("file"))

        def mv(self, old, new):
            assert any(name.endswith("a.ckpt") for name in os.listdir("runs")) or not saved
            if not self.exists(new):
                super().mv(old, new)
            elif refusal:
                raise refusal

    fsspec.register_implementation("store", Store)
    os.mkdir("runs")
    Path(abandoned := f"runs/.{'a' * 32}.partial").touch()
    os.utime(abandoned, (0, 0))
    for saved in range(2):
        save({"life": saved}, "store://runs/a.ckpt")
        assert torch.load("runs/a.ckpt") == {"life": saved} and os.listdir("runs") == ["a.ckpt"]


@pytest.mark.parametrize("fails", [False, True])
def test_async_checkpoint_io_removes_the_old_file_only_once_the_new_one_is_written(fails):
    class Held(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert may_write.wait(30)
            if fails:
                raise OSError("the disk is full")
            super().save_checkpoint(*args, **kwargs)

    save({}, "old.ckpt")
    may_write, plugin = threading.Event(), AsyncCheckpointIO(Held())
    plugin.save_checkpoint({}, os.path.abspath("new.ckpt"))
    plugin.remove_checkpoint("old.ckpt")
    assert os.listdir() == ["old.ckpt"]
    may_write.set()
    with pytest.raises(OSError, match="full") if fails else nullcontext():
        plugin.teardown()
    assert os.listdir() == ["old.ckpt" if fails else "new.ckpt"]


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
            torch.manual_seed(0)
            model, stop = Model(), At("on_train_batch_end", signal_self, stop_at)
            torch.rand(stop_at if resume else 0)  # a resume does not depend on where the generator stands
            trainer = make_trainer(
                stop, ModelCheckpoint(directory, save_top_k=0), logger=CSVLogger("s3://runs", version=0)
            )
            with suppress(KeyboardInterrupt):
                trainer.fit(model, loader(shuffle=True), ckpt_path=resume)
            return trainer, weights(model)

        train(2)
        trainer, _ = train(3, "last")
        assert last_report(trainer).checkpoint == "s3://runs/saved/interrupted-epoch=1-step=5.ckpt"
        assert s3.glob("runs/saved/*.ckpt", refresh=True) == ["runs/saved/interrupted-epoch=1-step=5.ckpt"]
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
