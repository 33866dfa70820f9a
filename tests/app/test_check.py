"""``python -m lightning_graceful check``. Most tests fork the script's lives from this process, which is warm."""

import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import pytest
import pytorch_lightning as pl
from lightning_graceful.app.check import command
from lightning_graceful.app.check.life import VARIABLE
from lightning_graceful.app.check.script import python_arguments
from lightning_graceful.app.check.takeover import take_over

from support.jobs import SCRIPTS, Fork, output, python, wait_for

SCRIPT = str(SCRIPTS / "checked.py")


def run_taken_over(arguments):
    sys.argv = arguments
    take_over(pl)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(1)


def live_forked(arguments, life, title):
    life.directory.mkdir(parents=True)
    print(title)
    job = Fork(run_taken_over, arguments, env={VARIABLE: json.dumps(life)})
    status = job.wait()
    life.output.write_text(job.output)
    if life.resume_from and status == 0:
        assert len([path for path in life.state_dir.glob("*") if path.is_dir()]) <= 1, (
            "a resume has branched off as a run of its own"
        )
    return status


def check(*traits, **options):
    command.live = live_forked
    return command.main([SCRIPT, *traits, *([json.dumps(options)] if options else [])]), output()


def check_for_real(*words, **kwargs):
    job = python("-m", "lightning_graceful", "check", *words, **kwargs)
    return job.wait(170), job.output


@pytest.mark.short
def test_an_exact_script_is_stopped_inside_an_epoch_and_at_its_end():
    status, said = check("long", min_epochs=40, val_check_interval=5000)
    assert status == 0 and "Batches: 30, epochs: 3, resumes: 3." in said, said
    assert all(place in said for place in ("(epoch 0, batch 3)", "(epoch 0, batch 9)", "(epoch 1, batch 3)"))


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        ({"max_epochs": 1}, "Batches: 10, epochs: 1, resumes: 1."),
        ({"max_steps": 2}, "Batches: 2, epochs: 1, resumes: 1."),
        ({"accumulate_grad_batches": 4, "max_epochs": 2}, "Batches: 24, epochs: 2, resumes: 3."),
        ({"enable_checkpointing": False, "max_epochs": 1}, "a real stop saves nothing"),
    ],
)
@pytest.mark.sampled(every=3)
def test_the_stops_fit_the_run(options, summary):
    status, said = check(**options)
    assert status == 0 and summary in said, said


@pytest.mark.parametrize("where", ["batch", "loss", "weights"])
def test_it_names_the_first_step_that_differs_and_in_what(where):
    status, said = check(where, max_epochs=1, limit_val_batches=0)
    assert status == 1 and f"Not exact: step 5 (epoch 0, batch 4) differs in the {where}" in said, said
    assert ("first in net.bias" in said) == (where == "weights")


def test_a_script_that_fails_only_when_resumed_is_not_exact():
    status, said = check("fails on resume", max_epochs=1)
    assert status == 1 and "the resumed script fails" in said and "cannot load" in said, said


def test_the_real_files_are_neither_read_nor_touched_and_no_logger_starts():
    Path("saved").mkdir()
    Path("saved/last.ckpt").write_text("reading this would fail")
    os.environ.update(PL_GRACEFUL_RESUME="abc123", PL_GRACEFUL_STATE_DIR="state")
    status, said = check("files", max_epochs=2)
    assert status == 0, said
    assert sorted(map(str, Path().rglob("*"))) == ["saved", "saved/last.ckpt"]
    assert Path("saved/last.ckpt").read_text() == "reading this would fail"


@pytest.mark.parametrize(("trait", "expected"), [("dies", 2), pytest.param("plain", 0, marks=pytest.mark.heavy)])
def test_what_the_script_changes_by_itself_is_put_back(trait, expected):
    def files():
        return {path: (path.read_text(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}

    Path("adapter/empty").mkdir(parents=True)
    for name in ("model.pt", "notes", "adapter/weights"):
        Path(name).write_text("old")
    os.symlink("notes", "link")
    before = files()
    status, said = check("exports", trait, max_epochs=1)
    os.remove("download")
    assert status == expected and files() == before, said
    assert os.readlink("link") == "notes" and Path("adapter/empty").is_dir()


def test_the_tuner_is_not_taken_for_the_training():
    status, said = check("tuned", max_epochs=1)
    assert status == 0 and "Batches: 10," in said and not os.listdir(), said


def test_lightning_cli():
    logger = ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs"]
    saver = ["--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.dirpath=saved"]
    status, said = check("fit", "--trainer.max_epochs=1", "--model.rate", "0.01", *logger, *saver)
    assert status == 0 and not os.listdir(), said


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("fails", "the script's own error"),
        ("no fit", "without calling Trainer.fit"),
        ('{"fast_dev_run": 5}', "fast_dev_run"),
        ('{"max_steps": 1}', "ran 1 training batches"),
    ],
)
def test_it_says_why_it_could_not_run(trait, reason):
    status, said = check(trait)
    assert status == 2 and reason in said, said


@pytest.mark.parametrize(
    ("words", "environment", "reason"),
    [
        ([], {}, "name a script"),
        (["python"], {}, "name a script"),
        (["--lr", "1"], {}, "name a script"),
        (["trian.py"], {}, "no script 'trian.py'"),
        (["train.ipynb"], {}, "not a training script in Python"),
        ([SCRIPT], {"PL_GRACEFUL": "off"}, "PL_GRACEFUL turns"),
        ([SCRIPT], {"PL_GRACEFUL_AUTOSAVE": "often"}, "PL_GRACEFUL_AUTOSAVE"),
    ],
)
def test_bad_input(words, environment, reason):
    Path("train.ipynb").write_text("{}")
    os.environ.update(environment)
    assert command.main(words) == 2 and reason in output()


def test_the_script_as_people_type_it():
    os.environ.update(HOME=str(SCRIPTS), PATH=str(Path(sys.executable).parent))
    for words in ([SCRIPT], ["python", SCRIPT], ["/usr/bin/python3.11", SCRIPT], ["~/checked.py"]):
        assert python_arguments([*words, "-h", "a b"]) == [SCRIPT, "-h", "a b"]
    assert python_arguments(["python3", "-m", "package.train", "fit"]) == ["-m", "package.train", "fit"]
    assert python_arguments(["pytest", "-q"]) == [str(Path(sys.executable).with_name("pytest")), "-q"]


def test_the_real_command_on_a_script_that_does_not_repeat_itself():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os, sys\nopen(f'ran-{os.getpid()}', 'w').write(sys.orig_argv[1])")
    status, said = check_for_real(SCRIPT, "unseeded", "files", env={"PYTHONPATH": "site"})
    assert status == 1 and "does not repeat itself, even unstopped: step 1 (epoch 0, batch 0)" in said, said
    assert [name for name in os.listdir() if not name.startswith("ran-")] == ["site"]
    assert [path.read_text() for path in Path().glob("ran-*")].count(SCRIPT) == 2


def test_a_stopped_check_leaves_no_process_and_no_file():
    Path("temporary").mkdir()
    Path("waits.py").write_text("import os, signal\nos.fork()\nopen('began', 'w')\nsignal.pause()")
    job = python("-m", "lightning_graceful", "check", "waits.py", env={"TMPDIR": os.path.abspath("temporary")})
    wait_for(Path("began").exists)
    job.signal(signal.SIGTERM)
    assert job.wait() == 2 and "interrupted" in job.output and not os.listdir("temporary")


@pytest.mark.heavy
@pytest.mark.parametrize(("strategy", "trait"), [("ddp", "unified"), ("ddp_spawn", "plain")])
def test_two_ranks(strategy, trait):
    options = {"devices": 2, "strategy": strategy, "max_epochs": 1}
    status, said = check_for_real(SCRIPT, trait, "files", "long", json.dumps(options))
    assert status == 0 and not os.listdir(), said
