"""``runs`` and ``clean``."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from lightning_graceful.__main__ import main
from pytorch_lightning.callbacks import ModelCheckpoint

from support.jobs import ROOT, Fork, wait_for
from support.scripts import STATE, EndsAt, fit, killed_after, life, names
from support.training import At, raiser


def command(*words, typed=""):
    sys.argv, sys.stdin = ["lightning_graceful", *words], io.StringIO(typed)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return main(), out.getvalue(), err.getvalue()


def listed():
    return json.loads(command("runs", "--json")[1])


def failing():
    with pytest.raises(MemoryError):
        fit(ModelCheckpoint("failed"), At("on_train_batch_start", raiser(MemoryError("s3cret")), 6))


@pytest.fixture
def living():
    def start():
        pause = At("on_train_batch_end", lambda: (Path("paused").touch(), wait_for(Path("go on").exists)), 6)
        job = Fork(fit, ModelCheckpoint("running"), pause)
        wait_for(Path("paused").exists)
        return lambda: (Path("go on").touch(), job.result())

    return start


def test_each_state_is_shown_with_its_reason(living):
    assert command("runs")[:2] == (0, f"No runs in {STATE.resolve()}\n") and listed() == []
    life(fit, ModelCheckpoint("stopped"), EndsAt(6))
    life(fit, ModelCheckpoint("crashed"), killed_after(10), argv=["a/crash.py", "s3cret"])
    life(fit, ModelCheckpoint("finished"), env={"AUTO_RESUME": 1}, argv=["done.py"])
    life(failing, argv=["fail.py"])
    finish = living()
    rows, table = listed(), command("runs")[1]
    finish()
    assert [(row["state"], row["reason"], row["step"], os.path.basename(row["directory"])) for row in rows] == [
        ("running", None, 4, "running"),
        ("failed", "MemoryError", 5, "failed"),
        ("finished", None, 12, "finished"),
        ("crashed", None, 8, "crashed"),
        ("stopped", "SIGTERM", 6, "stopped"),
    ]
    assert table.splitlines()[-1].split()[:4] == [rows[-1]["id"], "stopped", "(SIGTERM)", "6"] and "crash.py" in table
    assert not any(b"s3cret" in path.read_bytes() for path in STATE.glob("*/record.json"))


def test_a_run_that_hides_a_further_one_is_flagged():
    life(fit, EndsAt(10)), life(fit, EndsAt(2))
    newer, older = listed()
    assert (newer["hides"], older["hides"]) == (older["id"], None) and f"hides {older['id']}" in command("runs")[1]


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"format": 2}', '{"format": 1}', None, {"step": "x"}, {"directories": 3}]
)
def test_a_damaged_record_is_skipped_with_a_message(damage):
    shutil.copytree(ROOT / "tests/fixtures/format-3/state", STATE)
    (good,) = STATE.iterdir()
    record = json.loads((good / "record.json").read_text())
    (bad := STATE / ("f" * 12)).mkdir()
    if isinstance(damage, dict):
        damage = json.dumps(record | {"header": record["header"] | {"run": bad.name}} | damage)
    if damage is not None:
        (bad / "record.json").write_text(damage)
    status, table, complaint = command("runs")
    assert status == 0 and good.name in table and bad.name not in table and bad.name in complaint


def test_text_from_a_record_stays_text():
    life(fit, ModelCheckpoint("new\nline"), EndsAt(2), argv=["\x1b[2Jé.py"])
    (_, row) = command("runs")[1].splitlines()
    assert r"\x1b[2Jé.py" in row and r"new\nline" in row


def test_runs_imports_no_torch_and_opens_no_checkpoint():
    life(fit, EndsAt(2))
    program = """if True:
        import runpy, sys
        sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".ckpt") and print("opened"))
        sys.argv[1:] = ["runs"]
        try:
            runpy.run_module("lightning_graceful", run_name="__main__")
        finally:
            print("torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "stopped" in printed and "opened" not in printed and printed.endswith("False\n")


def test_clean_removes_only_what_finished_runs_have_left_of_ours_once_confirmed():
    for step in (7, None):
        life(fit, ModelCheckpoint("done", save_top_k=0), EndsAt(step), resume="last")
    life(fit, ModelCheckpoint("open"), EndsAt(6), argv=["open.py"])
    status, listing, _ = command("clean")
    assert status == 1 and "done/interrupted-epoch=1-step=7.ckpt" in listing and "kB" in listing and names("done")
    assert command("clean", typed=" Y\n")[0] == 0 and names("done") == []
    (unfinished,) = listed()
    assert command("clean")[1] == "Nothing to remove.\n" and len(names("open")) == 2
    assert command("clean", unfinished["id"][:4].upper(), typed="yes\n")[0] == 0
    assert names("open") == ["epoch=0-step=4.ckpt"] and not STATE.exists()
    assert command("clean", "abc")[::2] == (2, "No run has an id that starts with 'abc'.\n")


def test_clean_spares_a_living_run_a_named_file_and_one_that_the_user_has_replaced(living):
    life(fit, ModelCheckpoint("named"), EndsAt(2), argv=["named.py"])
    life(fit, ModelCheckpoint("branch"), resume="named/interrupted-epoch=0-step=2.ckpt", argv=["branch.py"])
    life(fit, ModelCheckpoint("replaced"), EndsAt(6), argv=["replaced.py"])
    shutil.copy("replaced/epoch=0-step=4.ckpt", "replaced/interrupted-epoch=1-step=6.ckpt")
    finish, before = living(), sorted(Path().rglob("*.ckpt"))
    complaint = command("clean", *(row["id"] for row in listed()), typed="y")[2]
    assert sorted(Path().rglob("*.ckpt")) == before and [row["state"] for row in listed()] == ["running"]
    finish()
    assert "is alive" in complaint
