"""A copy of Lightning with the series applied, and jobs that train with it."""

import importlib.metadata
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from support.jobs import ROOT, own_group

# A clone of Lightning to test in the place of the installed package.
CLONE = os.environ.get("LIGHTNING")
DOCS_INDEX = "docs/source-pytorch/common/index.rst"


def write_series(out):
    subprocess.run([sys.executable, ROOT / "upstream/make_patches.py", out, *filter(None, [CLONE])], check=True)
    return out / "upstream"


def git(tree, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", tree, *identity, *arguments], text=True)


def copy_lightning(tree):
    installed = importlib.metadata.distribution("lightning").locate_file("lightning")
    shutil.copytree(Path(CLONE, "src/lightning") if CLONE else installed, tree / "src/lightning")
    if CLONE:
        shutil.copy(Path(CLONE, "src/version.info"), tree / "src")
    index = tree / DOCS_INDEX
    index.parent.mkdir(parents=True)
    # The installed package has no docs. The entries are not where the patch expects them, as in a real clone.
    entries = ["one", "two", "three", "four", "../advanced/model_init", "../common/tbptt", "five"]
    index.write_text(Path(CLONE, DOCS_INDEX).read_text() if CLONE else "".join(f"   {entry}\n" for entry in entries))
    (tree / ".gitignore").write_text("__pycache__\n")
    git(tree, "init", "-q")
    git(tree, "add", ".")
    git(tree, "commit", "-qm", "Lightning")
    return tree


def load(tree):
    """Makes `lightning` mean the copy, for the rest of this process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning"]:
        del sys.modules[name]
    sys.path.insert(0, str(tree / "src"))
    pl = importlib.import_module("lightning.pytorch")
    assert Path(pl.__file__).is_relative_to(tree)
    return pl


def run_tests(tree, files, *options):
    """Runs Lightning's tests in this process. Returns how many passed, and the error of each that failed."""

    class Recorder:
        def pytest_runtest_logreport(self, report):
            if report.failed:
                failures[report.nodeid] = report.longrepr.reprcrash.message
            elif report.passed and report.when == "call":
                passed.append(report.nodeid)

    passed, failures = [], {}
    load(tree)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-q", "--tb=short", f"--rootdir={tree}", f"--basetemp={Path.cwd() / 'runs'}", *options]
    status = pytest.main([*arguments, *(str(tree / file) for file in files)], plugins=[Recorder()])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), status
    return len(passed), failures


@dataclass
class Ending:
    raised: str = "nothing"
    hooks: Counter[str] = field(default_factory=Counter)
    handled: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    has_sigint_back: bool = False
    epoch: int = 0


def fit(pl, *, fail_at=None, broken_hook=False, workers=0, max_epochs=3, on_start=lambda: None):
    class Model(pl.LightningModule):
        always_call_on_train_end = True

        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(1))

        def on_train_start(self):
            ending.hooks["module start"] += 1
            on_start()

        def training_step(self, batch, batch_idx):
            if batch_idx == fail_at:
                raise ValueError("from the step")
            return (self.scale * batch).square().mean()

        def on_train_end(self):
            ending.hooks["module end"] += 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_exception(trainer, module, exception):
        ending.handled.append(type(exception).__name__)
        if broken_hook:
            raise OSError("from the hook")

    ending = Ending()
    sys.unraisablehook = lambda dropped: ending.ignored.append(repr(dropped.exc_value))
    callback = pl.callbacks.LambdaCallback(
        on_train_start=lambda *_: ending.hooks.update(["callback start"]),
        on_train_end=lambda *_: ending.hooks.update(["callback end"]),
        on_exception=on_exception,
    )
    callback.always_call_on_train_end = True
    trainer = pl.Trainer(max_epochs=max_epochs, callbacks=callback, logger=False, enable_checkpointing=False)
    try:
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(400, 1), batch_size=10, num_workers=workers))
    except BaseException as error:
        ending.raised = type(error).__name__
    ending.has_sigint_back = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ending.epoch = trainer.current_epoch
    return ending


def fit_with_ctrl_c_in_a_fork(pl):
    """In stock Lightning, Python drops the KeyboardInterrupt, as it does all that a fork handler raises."""
    forks = []

    def after_fork():
        forks.append(None)
        if len(forks) == 15:  # among the second epoch's ten workers
            os.killpg(own_group(), signal.SIGINT)

    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(after_in_parent=after_fork)
    return fit(pl, workers=10)
