"""The series for Lightning, applied to a copy of it. The package is off, unless a test says otherwise."""

import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from lightning_utilities.core.imports import RequirementCache
from patched import copy_lightning, fit, fit_with_ctrl_c_in_a_fork, git, load, write_series

from support.jobs import ROOT, Fork, in_new_process, python, wait_for

pytestmark = pytest.mark.skipif(not RequirementCache("lightning>=2.6"), reason="the series is for today's Lightning")

CTRL_CS = int(os.environ.get("UPSTREAM_CTRL_CS", 2))
EACH_ONCE = {"callback start": 1, "module start": 1, "callback end": 1, "module end": 1}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def whole(series, tmp_path_factory):
    tree = copy_lightning(tmp_path_factory.mktemp("whole"))
    git(tree, "apply", series[0].parents[1] / "upstream.patch")
    return tree


@pytest.fixture(autouse=True)
def _without_the_package(monkeypatch):
    monkeypatch.setenv("PL_GRACEFUL", "0")


def added_lines(patch):
    counts = (line.split("\t") for line in git(".", "apply", "--numstat", patch).splitlines())
    return {path: int(added) for added, _, path in counts}


def assert_ended_by_ctrl_c(ending):
    assert (ending.raised, ending.handled) == ("SystemExit", ["KeyboardInterrupt"]), ending
    assert ending.hooks == EACH_ONCE and ending.has_sigint_back, ending


def test_each_patch_is_a_small_and_complete_pull_request(series):
    assert [patch.name[:4] for patch in series] == ["0001", "0002", "0003", "0004"]
    for patch, limit in zip(series, (99, 250, 250, 250), strict=True):
        added = added_lines(patch)
        assert 0 < sum(count for path, count in added.items() if re.fullmatch(r"src/.*\.py", path)) <= limit
        assert {Path(path).parts[0] for path in added} == {"src", "tests", "docs"}
        assert "src/lightning/pytorch/CHANGELOG.md" in added


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_patch_works_with_only_those_before_it(series, count, tmp_path):
    tree = copy_lightning(tmp_path / "lightning")
    git(tree, "am", *series[:count])
    pl = load(tree)

    ending = in_new_process(fit, pl, fail_at=3, broken_hook=True)
    assert (ending.raised, ending.chained) == ("ValueError", ["OSError"])
    ending = in_new_process(fit, pl, fail_at=3)
    assert ending.raised == "ValueError"
    assert ending.hooks["module end"] == ending.hooks["callback end"] == (count >= 2)
    if count >= 3:
        ending = in_new_process(fit_with_ctrl_c_in_a_fork, pl)
        assert_ended_by_ctrl_c(ending)
        assert (ending.epoch, ending.ignored) == (1, [])

    tests = [str(tree / path) for path in added_lines(series[count - 1]) if path.startswith("tests/")]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert pytest.main(["-q", f"--rootdir={tree}", f"--basetemp={tmp_path / 'runs'}", *tests]) == 0


def test_hooks_run_once_with_the_package_on_top(whole):
    os.environ["PL_GRACEFUL"] = "1"
    pl = load(whole)
    finished, failed = in_new_process(fit, pl), in_new_process(fit, pl, fail_at=3, broken_hook=True)
    stopped = in_new_process(fit_with_ctrl_c_in_a_fork, pl)
    # Only the package raises KeyboardInterrupt, so this also shows that it was active.
    assert [ending.raised for ending in (finished, failed, stopped)] == ["nothing", "ValueError", "KeyboardInterrupt"]
    assert finished.hooks == failed.hooks == stopped.hooks == EACH_ONCE
    assert (failed.handled, stopped.handled) == (["ValueError"], ["KeyboardInterrupt"])


def test_ctrl_c_at_random_moments_with_ten_workers(whole):
    pl = load(whole)
    for seed in range(CTRL_CS):
        began = Path(f"began-{seed}")
        job = Fork(fit, pl, workers=10, max_epochs=-1, on_start=began.touch)
        wait_for(began.exists)
        time.sleep(random.Random(seed).uniform(0, 1))
        job.signal(signal.SIGINT, group=True)
        ending = job.result()
        assert_ended_by_ctrl_c(ending)
        assert not ending.ignored and "A shutdown step failed" not in job.output, job.output


def test_a_lightning_that_the_edits_do_not_fit_is_named(tmp_path):
    source = tmp_path / "clone/src/lightning/pytorch/trainer/call.py"
    source.parent.mkdir(parents=True)
    source.write_text("import os\n")
    job = python(ROOT / "upstream/make_patches.py", "out", "clone")
    assert job.wait() == 1
    assert "does not fit this Lightning. src/lightning/pytorch/trainer/call.py: 'sys'" in job.output
    assert not Path("out").exists()
