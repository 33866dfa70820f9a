"""A run's folder: what it keeps out of checkpoints, how long it lives, and what happens without it."""

import fcntl
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import uuid
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning_graceful.storage import finished, liveness
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from support.jobs import ROOT, Fork, wait_for
from support.scripts import STATE, EndsAt, fit, killed_after, life, names, tree
from support.training import At, Model

AUTO = {"AUTO_RESUME": 1, "AUTOSAVE": "off"}


class Remembering(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(f"patient {batch[0, 0]:.0f}")
        self.logger and self.logger.log_metrics({"note": self.seen[-1]}, self.global_step)
        return super().training_step(batch, batch_idx) * len(self.seen)


def saver(directory="ckpt", **options):
    return ModelCheckpoint(directory, every_n_train_steps=3, **options)


def unpacked(path):
    ranks = torch.load(path, weights_only=True)["lightning_graceful"]["ranks"]
    return Path(path).read_bytes() + b"".join(zlib.decompress(rank["state"].numpy().tobytes()) for rank in ranks)


def the_folder():
    (folder,) = STATE.iterdir()
    return folder


@pytest.mark.short
def test_private_state_is_in_the_folder_only_and_goes_with_the_runs_end():
    def options():
        return {"model": Remembering, "resume": "last", "logger": CSVLogger("logs"), "argv": ["train.py", "s3cret"]}

    whole = life(fit, saver("whole"), **options())
    assert not STATE.exists()
    life(fit, saver(), killed_after(7), **options())
    assert names("ckpt") == ["epoch=1-step=6.ckpt"]
    content = unpacked("ckpt/epoch=1-step=6.ckpt")
    assert not [text for text in ("patient", "s3cret", socket.gethostname() + ".") if text.encode() in content]
    assert (
        b"s3cret" not in (record := (the_folder() / "record.json").read_bytes()) and os.getcwd().encode() not in record
    )
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [the_folder(), *the_folder().iterdir()]} == {0}
    resumed = life(fit, saver(), **options())
    assert (resumed.began, resumed.weights) == (6, whole.weights) and "not exact" not in resumed.said
    assert not STATE.exists()


def test_git_ignores_the_folder():
    life(fit, saver(), killed_after(7))
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--short"], text=True).split() == ["??", "ckpt/"]


@pytest.mark.parametrize(("model", "is_needed"), [(Model, False), (Remembering, True)])
def test_without_the_folder_a_resume_warns_only_if_it_was_needed(model, is_needed):
    whole = life(fit, saver("whole"), model=model)
    life(fit, saver(), killed_after(7), model=model)
    shutil.rmtree(STATE)
    resumed = life(fit, saver(), model=model, resume="last")
    assert resumed.began == 6 and ("model.seen" in resumed.said) == is_needed == (resumed.weights != whole.weights)


@pytest.mark.parametrize(("how", "began"), [({"env": AUTO}, 6), ({"resume": "last"}, 0)], ids=["auto_resume", "last"])
def test_without_the_folder_ordinary_files_in_a_version_go_on_only_under_auto_resume(how, began):
    life(fit, saver(None), killed_after(7), logger=CSVLogger("logs"))
    shutil.rmtree(STATE)
    assert life(fit, saver(None), logger=CSVLogger("logs"), **how).began == began


def test_a_folder_that_cannot_be_written_costs_no_run_and_no_stop_checkpoint():
    STATE.touch()
    whole = life(fit, saver("whole"))
    life(fit, saver(), EndsAt(7))
    resumed = life(fit, saver(), resume="last")
    assert (resumed.began, resumed.weights) == (7, whole.weights)


def test_a_project_can_move():
    def inside(directory, *callbacks):
        os.chdir(directory)
        return fit(saver(None), *callbacks, model=Remembering, logger=CSVLogger("logs"), resume="last")

    os.mkdir("whole"), os.mkdir("old")
    life(inside, "old", killed_after(7))
    os.rename("old", "new")
    resumed = life(inside, "new")
    assert (resumed.began, resumed.weights) == (6, life(inside, "whole").weights)


def test_the_folder_does_not_grow_with_the_saves():
    life(fit, ModelCheckpoint("ckpt", every_n_train_steps=1, save_last=True), killed_after(11))
    assert len(list(the_folder().glob("state-*"))) == 3


@pytest.mark.short
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_steps": np.int64(10)},
        lambda: {"max_steps": np.ceil(9.5)},
        lambda: {"logger": CSVLogger("logs", version=np.int64(2))},
        lambda: {"logger": CSVLogger(Path("logs"), version=uuid.uuid4())},
    ],
)
@pytest.mark.sampled(every=2)
def test_every_file_loads_as_weights_only_whatever_the_types(options):
    life(fit, saver(save_top_k=-1), EndsAt(7), **options())
    assert json.loads((the_folder() / "record.json").read_text())["step"] == 7
    assert [torch.load(path, weights_only=True)["global_step"] for path in sorted(Path("ckpt").iterdir())] == [3, 6, 7]


@pytest.mark.parametrize("job", [{}, {"SLURM_JOB_ID": "5"}], ids=["plain", "SLURM"])
def test_a_new_fit_opens_no_old_checkpoint(job):
    def opened():
        paths = []
        os.environ.update(job)
        sys.addaudithook(lambda event, args: event == "open" and "r" in str(args[1]) and paths.append(str(args[0])))
        fit(logger=CSVLogger("logs"))
        return [path for path in paths if path.endswith(".ckpt")]

    for ending in (killed_after(7), EndsAt(7), EndsAt(None)):
        life(fit, ending, logger=CSVLogger("logs"))
    assert life(opened).result == []


def unreadable(part, **options):
    def refuse(event, args):
        if event == "open" and str(args[0]).endswith(".ckpt") and part in str(args[0]):
            raise PermissionError(13, "archived", args[0])

    sys.addaudithook(refuse)
    return fit(logger=CSVLogger("logs"), resume="last", **options)


def test_another_runs_unreadable_file_fails_nothing_and_the_runs_own_is_an_error():
    life(fit, EndsAt(7), logger=CSVLogger("logs"), argv=["other.py"])
    shutil.rmtree(STATE)
    life(fit, EndsAt(6), logger=CSVLogger("logs"))
    with pytest.raises(AssertionError, match=r"no whole checkpoint.*version_1.*archived"):
        life(unreadable, "version_1")
    assert life(unreadable, "version_0").began == 6


@pytest.mark.short
def test_the_markers_of_format_2_are_read_and_cleared():
    def source():
        with pytest.raises(SystemExit):
            fit(ModelCheckpoint("ckpt"), At("on_fit_start", sys.exit), resume="last")

    os.mkdir("ckpt")
    path = shutil.copy(ROOT / "tests/fixtures/format-2.ckpt", "ckpt/epoch=1-step=6.ckpt")
    checkpoint = torch.load(path)
    header = checkpoint["lightning_graceful"]["header"]
    header["directory"], header["identity"]["ordinal"] = os.path.abspath("ckpt"), 0
    torch.save(checkpoint, path)
    life(source)
    assert not STATE.exists()  # without a marker it has finished
    Path(f"ckpt/.unfinished-{header['run']}").touch()
    life(source)
    assert names(STATE) == [header["run"]] and names("ckpt") == ["epoch=1-step=6.ckpt"]


def on_another_machine(folder):
    record = json.loads((folder / "record.json").read_text())
    (folder / "record.json").write_text(json.dumps(record | {"kernel": "another"}))


def test_a_dead_machines_lock_hides_no_run():
    liveness.BEAT_SECONDS = 0.05
    life(fit, saver(), killed_after(7), env=AUTO)
    on_another_machine(the_folder())
    with open(the_folder() / "alive", "r+b") as stale:
        fcntl.lockf(stale, fcntl.LOCK_EX)
        assert life(fit, saver(), env=AUTO).began == 6


def test_a_run_that_is_alive_on_another_machine_is_not_taken_over():
    liveness.BEAT_SECONDS = 0.5
    pause = At("on_train_batch_end", lambda: (Path("paused").touch(), wait_for(Path("go on").exists)), 7)
    living = Fork(lambda: life(fit, saver(), pause).began)
    wait_for(Path("paused").exists)
    on_another_machine(the_folder())
    second = life(fit, saver(), env=AUTO)
    Path("go on").touch()
    assert living.result() == 0 and second.began == 0 and "still alive" in second.said


def test_finished_records_do_not_pile_up():
    finished.MOST_KEPT = 2
    life(lambda: [fit(seed=seed, max_epochs=1) for seed in range(6)], env=AUTO)
    assert len(names(STATE)) == 2


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.sampled(every=2)
def test_a_run_that_was_stopped_and_finished_leaves_what_an_unstopped_one_does(signum):
    def inside(directory, step):
        os.makedirs(directory, exist_ok=True), os.chdir(directory)
        try:
            fit(ModelCheckpoint(save_last=True), EndsAt(step, signum), logger=CSVLogger("logs"), resume="last")
        except KeyboardInterrupt:
            return

    life(inside, "stock", None, env={"": 0})
    for step in (2, 7, None):
        life(inside, "ours", step)
    assert tree("ours") == tree("stock")


def test_a_stop_checkpoint_that_nothing_has_replaced_stays_with_its_record():
    for step in (7, None):
        life(fit, ModelCheckpoint("ckpt", save_top_k=0), EndsAt(step), resume="last")
    assert names("ckpt") == ["interrupted-epoch=1-step=7.ckpt"] and not list(the_folder().glob("state-*"))
    assert life(fit, ModelCheckpoint("ckpt", save_top_k=0), resume="last").began == 0
