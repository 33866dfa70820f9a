"""The patches for Lightning, applied to a copy of it. The package is off, unless a test says otherwise."""

import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from lightning_utilities.core.imports import RequirementCache
from patched import DOCS_INDEX, copy_lightning, fit, fit_with_ctrl_c_in_a_fork, git, load, run_tests, write_series

from support.jobs import ROOT, Fork, in_new_process, python, script, wait_for

pytestmark = pytest.mark.skipif(not RequirementCache("lightning>=2.6"), reason="the series is for today's Lightning")

SERIES = ROOT / "upstream/series"
CTRL_CS = int(os.environ.get("UPSTREAM_CTRL_CS", 2))
EACH_ONCE = {"callback start": 1, "module start": 1, "callback end": 1, "module end": 1}
# How each patch's tests fail without it.
SYMPTOMS = {
    "1-restore-sigint": "SIGINT is still ignored",
    "2-teardown-after-failed-iter": r"Please call `iter\(combined_loader\)` first",
    "3-keep-remote-checkpoint": "the source was removed",
    "4-keep-dropped-ctrl-c": r"Ctrl\+C was lost",
    "5-ctrl-c-at-worker-start": "the iterator was left half-built|on_exception was cut short",
    "6-guard-shutdown": "the original exception was hidden",
    "7-worker-deadline": "the workers had no shared deadline|workers were left running",
    "8-on-train-end": "on_train_end was skipped",
}
WITH_ISSUE_TEXT = [name for name in SYMPTOMS if (SERIES / name / "issue.md").exists()]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def whole(built, tmp_path_factory):
    tree = copy_lightning(tmp_path_factory.mktemp("whole"))
    git(tree, "am", *sorted(built.glob("*.patch")))
    return tree


@pytest.fixture(autouse=True)
def _without_the_package(monkeypatch):
    monkeypatch.setenv("PL_GRACEFUL", "0")


def with_only(built, name):
    tree = copy_lightning(Path.cwd() / "lightning-clone")
    git(tree, "am", built / f"alone/{name}.patch")
    return tree


def take_back_the_fix(tree):
    git(tree, "checkout", "HEAD~", "--", "src")


def added_lines(tree, since="HEAD~"):
    counts = (line.split("\t") for line in git(tree, "diff", "--numstat", since, "HEAD").splitlines())
    return {path: int(added) for added, _, path in counts}


def added_tests(tree, since="HEAD~"):
    return [path for path in added_lines(tree, since) if path.startswith("tests/")]


def assert_ended_by_ctrl_c(ending):
    assert (ending.raised, ending.handled) == ("SystemExit", ["KeyboardInterrupt"]), ending
    assert ending.hooks == EACH_ONCE and ending.has_sigint_back and not ending.ignored, ending


def test_each_patch_is_a_small_and_complete_pull_request(built):
    assert sorted(patch.stem for patch in built.glob("alone/*")) == list(SYMPTOMS)
    tree = copy_lightning(Path.cwd() / "lightning-clone")
    base = git(tree, "rev-parse", "HEAD").strip()
    for name in SYMPTOMS:
        git(tree, "reset", "-q", "--hard", base)
        git(tree, "am", built / f"alone/{name}.patch")
        added, message = added_lines(tree), git(tree, "log", "-1", "--format=%b")
        assert 0 < sum(count for path, count in added.items() if re.fullmatch(r"src/.*\.py", path)) <= 100, name
        assert added_tests(tree) and "src/lightning/pytorch/CHANGELOG.md" in added, name
        assert re.search("^Fixes #ISSUE$" if name in WITH_ISSUE_TEXT else r"^Fixes #\d+$", message, re.MULTILINE), name
        has_page = (tree / DOCS_INDEX).with_name("interruption.rst").exists()
        assert (tree / DOCS_INDEX).read_text().count("<interruption>") == has_page, name


def test_the_series_and_the_single_diff_are_the_same_change(built, whole):
    tree = copy_lightning(Path.cwd() / "lightning-clone")
    git(tree, "apply", "--index", built.parent / "upstream.patch")
    assert git(tree, "write-tree") == git(whole, "rev-parse", "HEAD^{tree}")


@pytest.mark.parametrize("selection", ["not spawned", pytest.param("spawned", marks=pytest.mark.heavy)])
def test_the_whole_series_passes_its_tests(whole, selection):
    passed, failures = run_tests(whole, added_tests(whole, f"HEAD~{len(SYMPTOMS)}"), "-k", selection)
    assert passed and not failures


@pytest.mark.heavy
@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_patch_passes_its_tests_alone(built, name):
    tree = with_only(built, name)
    passed, failures = run_tests(tree, added_tests(tree))
    assert passed and not failures


@pytest.mark.heavy
@pytest.mark.parametrize("name", SYMPTOMS)
def test_its_tests_fail_without_the_patch(built, name):
    tree = with_only(built, name)
    take_back_the_fix(tree)
    _, failures = run_tests(tree, added_tests(tree))
    assert failures
    assert not {test: error for test, error in failures.items() if not re.search(SYMPTOMS[name], error)}


@pytest.mark.heavy
@pytest.mark.parametrize("name", WITH_ISSUE_TEXT)
def test_the_script_of_an_issue_shows_what_it_says(built, name):
    text = (SERIES / name / "issue.md").read_text()
    Path("report.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    seen = re.search(r"Seen:[^`]*(`+)(.+?)\1[.\n]", text)[2]
    tree = with_only(built, name)

    def run():
        load(tree)
        job = script("report.py")
        return job.wait(), job.output

    status, output = in_new_process(run)
    assert status == 0, output
    take_back_the_fix(tree)
    status, output = in_new_process(run)
    assert status == 1 and seen in output.splitlines()[-1], output


def test_ctrl_c_in_a_fork_handler(whole):
    ending = in_new_process(fit_with_ctrl_c_in_a_fork, load(whole))
    assert_ended_by_ctrl_c(ending)
    assert ending.epoch == 1


def test_ctrl_c_at_random_moments_with_ten_workers(whole):
    pl = load(whole)
    for seed in range(CTRL_CS):
        began = Path(f"began-{seed}")
        job = Fork(fit, pl, workers=10, max_epochs=-1, on_start=began.touch)
        wait_for(began.exists)
        time.sleep(random.Random(seed).uniform(0, 1))
        job.signal(signal.SIGINT, group=True)
        assert_ended_by_ctrl_c(job.result())
        assert "A step of the shutdown" not in job.output, job.output


def test_hooks_run_once_with_the_package_on_top(whole):
    os.environ["PL_GRACEFUL"] = "1"
    pl = load(whole)
    finished, failed = in_new_process(fit, pl), in_new_process(fit, pl, fail_at=3, broken_hook=True)
    stopped = in_new_process(fit_with_ctrl_c_in_a_fork, pl)
    # Only the package raises KeyboardInterrupt, so this also shows that it was active.
    assert [ending.raised for ending in (finished, failed, stopped)] == ["nothing", "ValueError", "KeyboardInterrupt"]
    assert finished.hooks == failed.hooks == stopped.hooks == EACH_ONCE
    assert (failed.handled, stopped.handled) == (["ValueError"], ["KeyboardInterrupt"])


@pytest.mark.heavy
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
@pytest.mark.parametrize("package", ["0", "1"], ids=["alone", "with the package"])
def test_each_of_two_ranks_gets_on_train_end_once(whole, strategy, package):
    environment = {"PYTHONPATH": str(whole / "src"), "PL_GRACEFUL": package}
    job = python(Path(__file__).with_name("two_ranks.py"), strategy, env=environment)
    assert job.wait(120) != 0
    assert "ValueError: from the validation" in job.output
    assert [Path(f"ended-{rank}").read_text() for rank in (0, 1)] == ["interrupted=True\n"] * 2, job.output


def test_a_lightning_that_the_edits_do_not_fit_is_named(tmp_path):
    source = tmp_path / "clone/src/lightning/pytorch/trainer/call.py"
    source.parent.mkdir(parents=True)
    source.write_text("import os\n")
    job = python(ROOT / "upstream/make_patches.py", "out", "clone")
    assert job.wait() == 1
    assert "does not fit this Lightning. src/lightning/pytorch/trainer/call.py: '_call_and_handle" in job.output
    assert not Path("out").exists()
