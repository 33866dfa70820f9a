"""A Lightning that is newer than this release is judged by a trial."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
from lightning_graceful.app.probe import verdict

from support.jobs import Fork, signal_self
from support.scripts import EndsAt, fit, killed_after, life, names
from support.training import At

AUTO = {"AUTO_RESUME": 1}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def verdicts():
    return [Path(name).suffix for name in names("cache/lightning_graceful") if not name.endswith(".lock")]


def on_next_lightning(*callbacks, trial=None, **options):
    """``trial`` is the exit status of a trial that is not really run."""
    pl.__version__ = "2.99.0rc1"
    if trial is not None:
        verdict._run_trial = lambda lightning: trial
    return fit(*callbacks, **options)


def test_jobs_that_start_together_share_one_trial_and_resume_exactly():
    def start():
        pl.__version__ = "2.99.0"
        pl.Trainer()

    jobs = [Fork(start, env={"RANK": str(rank), "PL_GRACEFUL_CHECKPOINT": "off"}) for rank in range(3)]
    for job in jobs:
        job.result()
    assert sum("is trying a stop and a resume" in job.output for job in jobs) == 1
    assert verdicts() == [".exact"]

    first = life(on_next_lightning, EndsAt(6), env=AUTO)
    second = life(on_next_lightning, env=AUTO)
    assert second.began == 6 and "trying" not in first.said and "Warning: lightning-graceful" not in first.said
    assert second.weights == life(fit).weights


@pytest.mark.heavy
def test_a_lightning_whose_loops_keep_something_new_fails_the_trial():
    """Its epochs draw from a generator that no checkpoint knows of."""
    shutil.copytree(Path(pl.__file__).parent, "next/pytorch_lightning")
    Path("next/pytorch_lightning/version.info").write_text("2.99.0")
    with open("next/pytorch_lightning/loops/fit_loop.py", "a") as source:
        source.write(
            "\n_start = _FitLoop.on_advance_start\n"
            "def on_advance_start(self):\n"
            "    import torch\n"
            "    self.starts = getattr(self, 'starts', 0) + 1\n"
            "    torch.manual_seed(self.starts)\n"
            "    _start(self)\n"
            "_FitLoop.on_advance_start = on_advance_start\n"
        )
    script = "import pytorch_lightning as pl; pl.__version__ = '2.99.0'; pl.Trainer()"
    environment = {**os.environ, "PYTHONPATH": os.path.abspath("next")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert "'exact resume', 'saves at errors' off, because a trial" in done.stderr
    assert verdicts() == [".not-exact"]


@pytest.mark.parametrize("ranks", [{}, {"strategy": "ddp_fork", "devices": 2}], ids=["one", "two"])
def test_after_a_failed_trial_stops_save_and_runs_continue_with_one_warning(ranks):
    options = {"trial": verdict.NOT_EXACT, "env": AUTO, **ranks}
    first = life(on_next_lightning, EndsAt(3), **options)
    second = life(on_next_lightning, **options)
    assert "interrupted-epoch=" in first.said and "-step=3.ckpt" in first.said
    assert "Restoring states" in second.said and "-step=3.ckpt" in second.said
    assert second.said.count("Lightning's own resume") == 1 and "not exact" not in second.said
    assert not list(Path().rglob("interrupted*"))
    assert ranks or (second.began, second.step) == (3, 12)


def test_after_a_failed_trial_a_kill_is_continued_and_an_accumulation_is_finished():
    options = {"trial": verdict.NOT_EXACT, "env": AUTO, "accumulate_grad_batches": 2}
    life(on_next_lightning, killed_after(3), **options)
    stop = At("on_train_batch_end", lambda: signal_self(signal.SIGTERM))
    assert "-step=3.ckpt" in life(on_next_lightning, stop, **options).said
    assert "exact resume was off" in life(fit, env=AUTO, accumulate_grad_batches=2).said


def test_a_trial_that_was_killed_is_not_remembered():
    assert "did not resume exactly" in life(on_next_lightning, trial=-signal.SIGKILL).said
    assert verdicts() == []


def test_a_cache_that_cannot_be_written_costs_only_the_trial():
    Path("cache").write_text("a file in the place of the directory")
    assert "lightning-graceful, on" not in life(on_next_lightning, trial=verdict.EXACT).said
