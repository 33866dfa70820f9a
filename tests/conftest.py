"""Every test body runs in a forked process with a session of its own, so it may send real signals."""

import logging
import multiprocessing
import os
import sys
from collections import Counter

import pytest
from lightning_utilities.core.imports import RequirementCache

import support.preload  # noqa: F401
from support import own_warnings
from support.jobs import Fork, JobFailed
from support.warm_up import warm_up

WATCHDOG_SECONDS = int(os.environ.get("WATCHDOG_SECONDS", 180))
# Where stock Lightning hangs, the watchdog's limit is the length of the test.
STOCK_SECONDS = int(os.environ.get("STOCK_SECONDS", 30))


def pytest_addoption(parser):
    parser.addoption("--stock", action="store_true", help="show that stock Lightning has the symptom of each fault")


def pytest_collection_finish():
    warm_up()


def symptom_of(item):
    fault = item.get_closest_marker("fault")
    if fault and fault.args and RequirementCache(f"pytorch-lightning>={fault.kwargs.get('since', 0)}"):
        return fault.args[0]
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    cases = Counter()
    for item in items:  # before pytest selects by marks
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("heavy"):
            if cases[item.function] % sampled.kwargs["every"]:
                item.add_marker("heavy")
            cases[item.function] += 1
    yield
    if config.getoption("stock"):  # the first case of each test
        items[:] = {item.function: item for item in reversed(items) if symptom_of(item)}.values()


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    uncaught = pyfuncitem.funcargs["tmp_path"].with_suffix(".warnings")

    def body():
        own_warnings.note_uncaught(uncaught)
        if pyfuncitem.get_closest_marker("forks"):
            multiprocessing.set_start_method("fork", force=True)
        for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).handlers = [logging.StreamHandler(sys.stderr)]
        pyfuncitem.obj(**arguments)

    if pyfuncitem.config.getoption("stock"):
        with pytest.raises(JobFailed, match=symptom_of(pyfuncitem)):
            Fork(body, env={"PL_GRACEFUL": "0"}).result(STOCK_SECONDS)
    else:
        Fork(body).result(WATCHDOG_SECONDS)
        if texts := own_warnings.unexpected(uncaught, pyfuncitem):
            pytest.fail("unexpected warnings:\n" + "\n".join(texts), pytrace=False)
    return True
