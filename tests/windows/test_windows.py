"""The Windows builds of Python and torch in a console, under Wine. ``make test-windows`` sets that up."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from support.jobs import execute, wait_for
from support.terminal import Terminal

pytestmark = pytest.mark.windows

JOB = Path(__file__).with_name("job.py")
CTRL_C = b"\x03"
CTRL_C_STATUS = 0xC000013A % 256
SECONDS = 300


class Console:
    def __init__(self, *arguments, **env):
        for name in ("waiting", "go on", "ended"):
            Path(name).unlink(missing_ok=True)
        self._terminal = Terminal()
        command = ["wine", os.environ["TEST_WINDOWS_PYTHON"], *arguments]
        self._job = execute(command, env, os.ttyname(self._terminal.slave))

    @property
    def text(self):
        return "".join(self._terminal.lines())

    def wait_until(self, is_true):
        def is_over():
            self._terminal.lines()  # or the job would block on a full terminal
            return is_true() or self._job.has_ended()

        wait_for(is_over, SECONDS)
        assert is_true(), self.text
        return self

    def shows(self, text):
        return self.wait_until(lambda: text in self.text)

    def waits(self):
        return self.wait_until(Path("waiting").exists)

    def press(self, key):
        os.write(self._terminal.master, key)
        return self

    def status(self):
        self.wait_until(self._job.has_ended)
        print(*filter(None, self._terminal.lines()), sep="\n")
        return self._job.wait()


def ends():
    return Path("ended").read_text().splitlines()


def assert_resumes_exactly(step, *arguments, **env):
    console = Console(JOB, *arguments, **env)
    assert console.status() == 0 and "not exact" not in console.text
    assert Path("began").read_text() == str(step)
    resumed = ends()
    os.mkdir("whole")
    os.chdir("whole")
    assert Console(JOB, *arguments, PL_GRACEFUL="0").status() == 0
    assert resumed == ends()


def stop(console, line):
    console.shows(f"{line}: stopping after this step.")
    Path("go on").touch()
    return console.status()


def runs():
    console = Console("-m", "lightning_graceful", "runs", "--json")
    assert console.status() == 0
    return [(run["state"], run["step"]) for run in json.loads(console.text)]


def test_ctrl_c_with_workers():
    console = Console(JOB, "workers", "wait").waits()
    assert stop(console.press(CTRL_C), "Ctrl+C") == CTRL_C_STATUS
    assert console.text.count("Traceback") == 1 and [end.split()[0] for end in ends()] == ["6"]
    assert runs() == [("stopped", 6)]
    assert_resumes_exactly(6, "workers")


def test_ctrl_c_while_workers_import_the_script():
    console = Console(JOB, "workers", "slow import").waits().press(CTRL_C).shows("Ctrl+C: stopping")
    Path("go on").touch()
    assert console.status() == CTRL_C_STATUS
    assert console.text.count("Traceback") == 1 and "unexpectedly" not in console.text


def test_a_second_press_stops_at_once():
    console = Console(JOB, "wait").waits().press(CTRL_C).shows("Press again")
    # A press within a second of the first does not count, and one after the exception would skip a hook.
    time.sleep(1.1)
    assert console.press(CTRL_C).status() == CTRL_C_STATUS
    assert [end.split()[0] for end in ends()] == ["5"] and not list(Path().rglob("*.ckpt"))


def test_ctrl_break_stops_and_saves():
    console = Console(JOB, "break", "wait").waits()
    assert stop(console, "Ctrl+Break") == 149 and len(ends()) == 1
    assert_resumes_exactly(6)


def test_an_error_loses_no_step():
    console = Console(JOB, "fail")
    assert console.status() == 1 and "ValueError: a bad batch" in console.text and len(ends()) == 1
    assert runs() == [("failed", 5)]
    assert_resumes_exactly(5)


def test_a_kill_resumes_from_the_autosave():
    settings = {"PL_GRACEFUL_AUTOSAVE": "0.001s", "PL_GRACEFUL_AUTO_RESUME": "1"}
    console = Console(JOB, "wait", **settings).waits()
    pid = int(Path("waiting").read_text())
    assert runs() == [("running", 5)]
    Console("-c", f"import os; os.kill({pid}, 9)").status()
    assert console.status() == 9 and not Path("ended").exists()
    assert runs() == [("crashed", 5)]
    assert_resumes_exactly(5, **settings)
    assert os.listdir("../saved") == os.listdir("saved")


def test_a_file_that_a_reader_has_open_is_replaced():
    assert Console(JOB, "read").status() == 0
    assert torch.load("export/model.ckpt")["global_step"] == 16 and os.listdir("export") == ["model.ckpt"]
