"""Runs code in a process session of its own, under a watchdog, and signals only what it has started."""

import atexit
import ctypes
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/scripts"
_PR_SET_PDEATHSIG = 1
SESSION_VARIABLE = "GRACEFUL_TEST_SESSION"


class JobFailed(AssertionError):
    pass


def wait_for(is_true, seconds=60, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := is_true()):
        if time.monotonic() > deadline:
            raise JobFailed(f"watchdog: waited {seconds} s for {what}")
        time.sleep(0.005)
    return result


def members(token):
    """Every living process that descends from the job, even one in another session, as torchrun's ranks are."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_member = os.getsid(process.pid) == token or str(token) in _sessions_of(process)
            if is_member and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _sessions_of(process):
    return process.environ().get(SESSION_VARIABLE, "").split()


def sweep(leader, seconds=5):
    """Kill what the job has left, and return its descriptions."""
    with suppress(JobFailed):
        wait_for(lambda: not members(leader), seconds)
    left = []
    for process in members(leader):
        with suppress(psutil.Error):
            left.append(f"{process.pid} {process.cmdline()}")
            assert process.pid > 1
            process.kill()
    return left


def enter_new_session():
    os.setsid()
    # A job that a killed job has started must not run on unwatched.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    os.environ[SESSION_VARIABLE] = f"{os.environ.get(SESSION_VARIABLE, '')} {os.getpid()}"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)


class Fork:
    """A function in a forked process. Forking spares each job the seconds that importing Lightning takes."""

    def __init__(self, function, *args, env=None, **kwargs):
        self._directory = tempfile.TemporaryDirectory()
        self._result, self._log = (Path(self._directory.name, name) for name in ("result", "log"))
        self._log.touch()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._run(lambda: function(*args, **kwargs), env or {})
            finally:
                os._exit(0)
        self._process = psutil.Process(self.pid)

    def _run(self, function, env):
        enter_new_session()
        os.environ.update(env)
        log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
        sys.unraisablehook = sys.__unraisablehook__
        Fork.log = self._log
        try:
            outcome = pickle.dumps((True, function()))
        except BaseException:
            outcome = pickle.dumps((False, traceback.format_exc()))
        self._result.write_bytes(outcome)
        multiprocessing.util._run_finalizers(-100)  # removes the temporary directory, as a normal exit does

    def wait(self, timeout=60):
        """Returns the exit status, once the process and all that it started are gone."""
        try:
            self.status = self._process.wait(timeout)
        except psutil.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            self.status = None
        left = sweep(self.pid, 0 if self.status is None else 5)
        self.output = self.printed()
        self._outcome = self._result.read_bytes() if self._result.exists() else None
        self._directory.cleanup()
        if self.status is None:
            raise JobFailed(f"watchdog: the job was still running after {timeout} s\n{self.output}")
        if left:
            raise JobFailed(f"processes were left behind: {left}\n{self.output}")
        return self.status

    def result(self, timeout=60):
        self.wait(timeout)
        return self.outcome()

    def outcome(self):
        if self._outcome is None:
            raise JobFailed(f"the job died with status {self.status}\n{self.output}")
        is_ok, value = pickle.loads(self._outcome)
        if not is_ok:
            raise JobFailed(f"{value}\n--- output ---\n{self.output[-6000:]}")
        return value

    def printed(self):
        return self._log.read_text(errors="replace")

    def has_ended(self):
        return self._process.status() == psutil.STATUS_ZOMBIE

    def signal(self, signum, group=False):
        wait_for(lambda: os.getsid(self.pid) == self.pid, what="the job's session")
        assert self.pid > 1 and self._process.is_running()
        (os.killpg if group else os.kill)(self.pid, signum)


def exit_as_python(main):
    """Run ``main``, and end this forked process as an interpreter would."""
    status = 0
    atexit._clear()
    try:
        main()
    except SystemExit as error:
        status = error.code or 0
    except BaseException as error:
        traceback.print_exc()
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    atexit._run_exitfuncs()
    multiprocessing.util._run_finalizers(-100)
    with suppress(OSError):
        sys.stdout.flush()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def in_new_process(function, *args, **kwargs):
    return Fork(function, *args, **kwargs).result()


def output():
    """What the current job has printed so far."""
    sys.stdout.flush()
    sys.stderr.flush()
    return Fork.log.read_text(errors="replace")


def own_group():
    group = os.getpgrp()
    assert group > 1 and str(group) in os.environ[SESSION_VARIABLE].split(), "not a group that the tests started"
    return group


def signal_group(signum):
    """From another process, as a terminal or a scheduler does: workers treat their parent's SIGTERM differently."""
    _kill(-own_group(), signum)


def _kill(target, signum):
    subprocess.run(["bash", "-c", f"kill -n {int(signum)} -- {target}"], start_new_session=True, check=True)


def signal_self(signum=signal.SIGINT):
    signal.raise_signal(signum)


def signal_child(pid, signum):
    assert pid > 1 and os.getsid(pid) == os.getsid(0)
    _kill(pid, signum)


def _attach(terminal):
    device = os.open(terminal, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(device, stream)


def execute(command, env=None, terminal=None):
    """Run a program as a job. With ``terminal``, that device is its controlling terminal."""

    def replace_process():
        if terminal is not None:
            _attach(terminal)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(str(command[0]), [str(part) for part in command])

    return Fork(replace_process, env=env)


def script(path, *arguments, env=None, terminal=None):
    """As ``python(path, ...)``, without the seconds that a new interpreter takes."""

    def main():
        if terminal is not None:
            _attach(terminal)
        sys.argv = [str(path), *arguments]
        exit_as_python(lambda: runpy.run_path(str(path), run_name="__main__"))

    return Fork(main, env=env)


def python(*arguments, **kwargs):
    return execute([sys.executable, *arguments], **kwargs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
