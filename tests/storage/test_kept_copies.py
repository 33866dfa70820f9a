"""What a finished run exported survives the ``on_train_end`` of runs that are stopped or fail."""

import errno
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch
from lightning_graceful.lightning.saving.exports import keeping_replaced_files
from lightning_graceful.storage.streaming import save_checkpoint

from support.jobs import Fork, output, signal_self, wait_for
from support.training import At, Model, loader, make_trainer, raiser

pytestmark = pytest.mark.short


def by_rename(text):
    Path("new").write_text(text)
    os.replace("new", "model")


def after_removal(text):
    with suppress(FileNotFoundError):
        os.remove("model")
    Path("model").write_text(text)


def as_directory(text):
    shutil.rmtree("model", ignore_errors=True)
    os.mkdir("model")
    Path("model/weights").write_text(text)


def by_safetensors(text):
    from safetensors.torch import save_file

    save_file({text: torch.ones(1)}, "model")


def by_open(text):
    Path("model").write_text(text)


WRITERS = {
    "open": by_open,
    "rename": by_rename,
    "remove": after_removal,
    "rmtree": as_directory,
    "torch.save": lambda text: torch.save(text, "model"),
    "safetensors": by_safetensors,
    "save_checkpoint": lambda text: save_checkpoint({"is": text}, "model"),
}


def failed_run(write, *args):
    with keeping_replaced_files(time.time()):
        write(*args)


def held():
    """The word in each file, the export's first."""
    contents = [(path / "weights" if path.is_dir() else path).read_bytes() for path in sorted(Path().iterdir())]
    return [word for content in contents for word in ("good", "better", "bad", "worse") if word.encode() in content]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_one_copy_is_kept_and_only_a_later_export_replaces_it(write):
    write("good")
    for text in ("bad", "bad", "worse"):
        failed_run(write, text)
        assert held() == [text, "good"]
    write("better")
    failed_run(write, "bad")
    assert held() == ["bad", "better"] and sorted(os.listdir())[1].startswith("model.kept")


def test_a_failed_fit_says_what_it_kept_and_a_finished_one_keeps_nothing():
    class Exporting(Model):
        def on_train_end(self):
            torch.save(self.global_step, "model")

    for _ in range(2):
        make_trainer(max_epochs=1, enable_checkpointing=False).fit(Exporting(), loader())
    assert not list(Path().glob("model?*"))
    with pytest.raises(ValueError, match="typo"):
        make_trainer(At("on_train_batch_start", raiser(ValueError("typo")))).fit(Exporting(), loader())
    (copy,) = Path().glob("model?*")
    assert (torch.load("model"), torch.load(copy)) == (0, 4) and output().count(copy.name) == 1


def test_nothing_is_kept_of_what_is_new_unchanged_appended_to_or_cleaned_up():
    def hook():
        Path("same").write_text("old")
        with open("log", "a") as file:
            file.write("new")
        os.remove("scratch")
        with tempfile.NamedTemporaryFile(dir="folder"), tempfile.TemporaryFile(dir="folder"):
            Path("folder/new").touch()
        Path("of this run").write_text("newer")

    os.mkdir("folder")
    for name in ("same", "log", "scratch", "of this run", "folder/old"):
        Path(name).write_text("old")
    os.utime("of this run", (time.time() + 1,) * 2)
    failed_run(hook)
    assert sorted(os.listdir()) == ["folder", "log", "of this run", "same"]


def test_a_hook_that_fails_or_is_killed_halfway():
    by_open("good")
    with pytest.raises(ZeroDivisionError):
        failed_run(lambda: os.remove("model") or 1 / 0)
    assert held() == ["good"]
    failed_run(by_open, "bad")
    assert Fork(failed_run, lambda: by_open("worse") or signal_self(signal.SIGKILL)).wait() == -signal.SIGKILL
    failed_run(by_open, "bad")
    assert held() == ["bad", "good"]


def test_a_file_that_is_moved_away_and_written_to_there():
    def hook():
        os.rename("model", "draft")
        Path("draft").write_text("bad")
        os.rename("draft", "model")

    by_open("good")
    failed_run(hook)
    assert held() == ["bad", "good"]


def test_a_file_that_cannot_be_copied_is_not_replaced():
    by_open("good")
    shutil.copy2 = raiser(OSError(errno.ENOSPC, "No space left"))
    with pytest.raises(OSError, match="no copy of it could be kept"):
        failed_run(by_open, "bad")
    assert held() == ["good"]


def test_a_rank_that_copies_while_another_already_writes(tmp_path_factory):
    signs, since = tmp_path_factory.mktemp("signs"), time.time() + 60

    def slow_rank():
        def copy(*paths, original=shutil.copy2):
            (signs / "copying").touch()
            wait_for((signs / "written").exists)
            original(*paths)

        shutil.copy2 = copy
        with keeping_replaced_files(since):
            by_open("worse")

    by_open("good")
    slow = Fork(slow_rank)
    wait_for((signs / "copying").exists)
    failed_run(by_open, "bad")
    (signs / "written").touch()
    slow.result()
    failed_run(by_open, "bad")
    assert held() == ["bad", "good"]


def test_a_remote_checkpoint():
    save_checkpoint({"is": "good"}, "memory://runs/a.ckpt")
    for text in ("bad", "worse"):
        failed_run(save_checkpoint, {"is": text}, "memory://runs/a.ckpt")
    assert [torch.load(file.open())["is"] for file in fsspec.open_files("memory://runs/*")] == ["worse", "good"]
