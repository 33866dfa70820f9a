"""Every test body runs in a forked process with a session of its own, so it may send real signals."""

import importlib
import logging
import os
import sys
import warnings

# RES_OPTIONS: torch asks DNS for the name of each loopback connection, and may wait seconds for an answer.
os.environ.update(RES_OPTIONS="attempts:0", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
for name in [name for name in os.environ if name.startswith(("PL_", "SLURM_"))]:
    del os.environ[name]

import pytest  # noqa: E402

from support.jobs import Fork, JobFailed  # noqa: E402

# Imported once here, since each would otherwise cost every job up to a second.
for name in ("pytorch_lightning", "torch._dynamo", "s3fs", "lightning_graceful.patching.apply"):
    importlib.import_module(name)

DEFAULT_SECONDS = int(os.environ.get("WATCHDOG_SECONDS", 120))
# Stock Lightning hangs in many of the cases, and the watchdog's limit is then the length of the test.
STOCK_SECONDS = 15


@pytest.fixture(autouse=True)
def stock(request):
    return getattr(request, "param", False)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("fault"):
        metafunc.parametrize("stock", [False, True], ids=["patched", "stock"], indirect=True)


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
    limit = pyfuncitem.get_closest_marker("timeout")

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
        Fork(body).result(limit.args[0] if limit else DEFAULT_SECONDS)
    return True
