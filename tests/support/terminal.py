"""A pseudo-terminal with an emulated screen, for a job that makes the file "waiting" and waits for "go on"."""

import fcntl
import os
import pty
import struct
import termios
from contextlib import suppress
from pathlib import Path

import pyte

from .jobs import script, wait_for


class Terminal:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("4H", 200, 100, 0, 0))
        self.screen = pyte.Screen(100, 200)
        self.stream = pyte.ByteStream(self.screen)
        os.set_blocking(self.master, False)
        test = os.getpid()  # a job's copy would keep the terminal open
        os.register_at_fork(after_in_child=lambda: os.getppid() == test and os.close(self.master))

    def start(self, *command, run=script):
        job = run(*command, env={"TERM": "xterm", "PYTHONWARNINGS": "ignore"}, terminal=os.ttyname(self.slave))
        wait_for(lambda: self.lines() and Path("waiting").exists())
        return job

    def lines(self):
        with suppress(BlockingIOError):
            while True:
                self.stream.feed(os.read(self.master, 65536))
        return [line.rstrip() for line in self.screen.display]

    def interrupt(self, job):
        os.write(self.master, b"\x03")
        wait_for(lambda: "Ctrl+C" in "".join(self.lines()), 10)
        Path("go on").touch()
        wait_for(lambda: self.lines() and job.has_ended())
        return job.wait()
