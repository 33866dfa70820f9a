"""A real terminal, shell, pipe and notebook kernel."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from support.jobs import ROOT, SCRIPTS, execute, members, script, wait_for
from support.terminal import Terminal

TRAIN = SCRIPTS / "train.py"


def saved():
    return Path("ended").exists() and Path("checkpoints/interrupted-epoch=0-step=3.ckpt").exists()


@pytest.mark.parametrize("bar", ["rich", "tqdm"])
def test_ctrl_c_prints_one_clean_line_and_restores_the_terminal(bar):
    terminal = Terminal()
    job = terminal.start(TRAIN, bar, "broken")
    assert terminal.interrupt(job) == -signal.SIGINT
    lines = [line for line in terminal.lines() if line]
    print(*lines, sep="\n")
    assert [line for line in lines if "Ctrl+C" in line] == [
        "Ctrl+C: stopping after this step. Press again to stop at once, unsaved."
    ]
    assert any(line.startswith("Saved /") for line in lines) and lines[-1] == "KeyboardInterrupt"
    assert any(line.startswith("Shutdown step 'Broken.on_exception' failed") for line in lines)
    assert saved() and not terminal.screen.cursor.hidden


@pytest.mark.heavy
def test_a_shell_loop_ends():
    terminal = Terminal()
    job = terminal.start(["bash", "-c", f"for run in 1 2; do {sys.executable} {TRAIN} tqdm; done"], run=execute)
    assert terminal.interrupt(job) == -signal.SIGINT
    assert Path("waiting").read_text() == "." and saved()


@pytest.mark.parametrize("bar", ["tqdm", pytest.param("rich", marks=pytest.mark.heavy)])
def test_a_pipe_to_tee_loses_nothing(bar):
    command = f"trap : INT; {sys.executable} {TRAIN} {bar} 2>&1 | tee log; exit ${{PIPESTATUS[0]}}"
    job = execute(["bash", "-c", command], env={"FORCE_COLOR": "1"})
    wait_for(Path("waiting").exists)
    (tee,) = [process for process in members(job.pid) if process.name() == "tee"]
    job.signal(signal.SIGINT, group=True)
    wait_for(lambda: tee not in members(job.pid))
    Path("go on").touch()
    assert job.wait() == 130 and saved()


@pytest.mark.parametrize("bar", ["rich", "tqdm"])
@pytest.mark.fault("SIGHUP.* == 129")
def test_a_closed_terminal_is_a_clean_stop(bar):
    terminal = Terminal()
    job = terminal.start(TRAIN, bar)
    os.close(terminal.master)
    Path("go on").touch()
    assert job.wait() == 129 and saved()


@pytest.mark.short
@pytest.mark.fault(r"assert \((0|1) == 143")
def test_sigterm_exits_143():
    job = script(TRAIN, "tqdm")
    wait_for(Path("waiting").exists)
    job.signal(signal.SIGTERM, group=True)
    Path("go on").touch()
    assert job.wait() == 143 and saved() and "Traceback" not in job.output


@pytest.mark.heavy
def test_a_notebook_is_interrupted_in_validation_and_trains_again():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()

    def cell(code, interrupts=0):
        request, printed = client.execute(code), []
        for _ in range(interrupts):
            wait_for(Path("waiting").exists)
            manager.interrupt_kernel()
            time.sleep(2.2 * (interrupts > 1))  # the time after which an unanswered press counts as stuck
        while (message := client.get_iopub_msg(timeout=60))["content"].get("execution_state") != "idle" or message[
            "parent_header"
        ].get("msg_id") != request:
            printed.append(message["content"].get("text") or message["content"].get("ename") or "")
        Path("waiting").unlink(missing_ok=True)
        return "".join(printed)

    try:
        cell(
            f"import ctypes, sys, threading, time; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
            "from support.training import *\n"
            "def pause(): open('waiting', 'w').close(); time.sleep(2)\n"
            "model, data = Model(), loader(num_workers=2, persistent_workers=True)\n"
            "trainer = make_trainer(At('on_validation_batch_end', pause))"
        )
        stopped = cell("trainer.fit(model, data, loader(num_workers=2))", interrupts=1)
        assert stopped.count("Ctrl+C") == 1 and "Saved" in stopped and stopped.endswith("KeyboardInterrupt")
        assert cell("print(model.training, workers(), model.calls['on_train_end'])") == "True [] 1\n"
        assert cell("trainer.fit(model, data, loader()); print(trainer.state.finished)").endswith("True\n")
        stuck = cell(
            "mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)\n"
            "def stick():\n"
            "    libc.pthread_mutex_lock(mutex)\n"
            "    threading.Timer(7, libc.pthread_mutex_unlock, [mutex]).start()\n"
            "    open('waiting', 'w').close()\n"
            "    libc.pthread_mutex_lock(mutex)\n"
            "make_trainer(At('on_train_batch_end', stick)).fit(model, loader())",
            interrupts=3,
        )
        assert "stuck in native code" in stuck and stuck.endswith("KeyboardInterrupt") and manager.is_alive()
    finally:
        manager.shutdown_kernel(now=True)
