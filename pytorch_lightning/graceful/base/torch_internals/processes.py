"""The private parts of a ``multiprocessing`` process."""

import multiprocessing.util
import os
import weakref
from contextlib import AbstractContextManager
from multiprocessing.process import BaseProcess

from ..shadowing import shadowed


def start_method_of(process: BaseProcess) -> str | None:
    return getattr(process, "_start_method", None) or multiprocessing.get_start_method()


def pickled_with_name(process: BaseProcess, name: object) -> AbstractContextManager[None]:
    return shadowed(process, "_name", name)


def share_temporary_directory(process: BaseProcess) -> None:
    directory = multiprocessing.util.get_temp_dir()
    vars(process)["_config"]["tempdir"] = directory if os.path.isdir(directory) else None


def make_terminate_kill(process: BaseProcess) -> None:
    popen = weakref.proxy(vars(process)["_popen"])
    popen.terminate = lambda: popen.kill()  # type: ignore[attr-defined]


def restore_terminate(process: BaseProcess) -> None:
    if (popen := vars(process)["_popen"]) is not None:
        del popen.terminate
