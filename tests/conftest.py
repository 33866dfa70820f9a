"""Every test body runs in a forked process with a session of its own, so it may send real signals."""

import logging
import os
import sys
import warnings

import pytest
from lightning_utilities.core.imports import RequirementCache

import support.preload  # noqa: F401
from support.jobs import Fork, JobFailed

WATCHDOG_SECONDS = int(os.environ.get("WATCHDOG_SECONDS", 180))
# Stock Lightning hangs in many of the cases, and the watchdog's limit is then the length of the test.
STOCK_SECONDS = int(os.environ.get("STOCK_SECONDS", 15))


@pytest.fixture(autouse=True)
def stock(request):
    return getattr(request, "param", False)


def pytest_generate_tests(metafunc):
    fault = metafunc.definition.get_closest_marker("fault")
    if fault and RequirementCache(f"pytorch-lightning>={fault.kwargs.get('since', 0)}"):
        modes = [pytest.param(False, id="patched"), pytest.param(True, id="stock", marks=pytest.mark.on_stock)]
        metafunc.parametrize("stock", modes, indirect=True)


def pytest_collection_modifyitems(items):
    """One case of each fault test is enough to show that stock Lightning fails it."""
    seen, kept = set(), []
    for item in items:
        is_stock = hasattr(item, "callspec") and item.callspec.params.get("stock")
        if not is_stock or item.function not in seen:
            kept.append(item)
        if is_stock:
            seen.add(item.function)
    items[:] = kept


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}

    def body():
        warnings.resetwarnings()
        warnings.simplefilter("ignore")
        for name in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).handlers = [logging.StreamHandler(sys.stderr)]
        pyfuncitem.obj(**arguments)

    if pyfuncitem.funcargs["stock"]:
        with pytest.raises(JobFailed) as failure:
            Fork(body, env={"PL_GRACEFUL": "0"}).result(STOCK_SECONDS)
        print(failure.value)
    else:
        Fork(body).result(WATCHDOG_SECONDS)
    return True
