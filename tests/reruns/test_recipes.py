"""Runs the blocks of docs/recipes.md, ends them, and runs them again."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from lightning_utilities.core.imports import RequirementCache

from support.jobs import ROOT, SCRIPTS, script

PAGE = (ROOT / "docs/recipes.md").read_text()


def blocks(title, language="python"):
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def taken_notes():
    notes = [json.loads(line) for line in Path("notes").read_text().splitlines()]
    Path("notes").unlink()
    return [{note["fit"]: note[key] for note in notes if key in note} for key in ("began", "weights")]


def run(path, *arguments, end=None, **env):
    """Returns the step at which each fit began, and the weights with which each finished."""
    sys.path.append(str(SCRIPTS))
    ending = {"END": json.dumps(end)} if end else {}
    job = script(os.path.abspath(path), *arguments, env={"NOTES": os.path.abspath("notes"), **ending, **env})
    assert job.wait() == 0 or end, job.output
    print(job.output)
    return taken_notes()


@pytest.mark.parametrize(
    ("arguments", "signum", "began"),
    [
        (["rate=0.2", "hydra.job.chdir=true"], signal.SIGKILL, {0.2: 4}),
        (["--multirun", "rate=0.1,0.2,0.3"], signal.SIGTERM, {0.2: 6, 0.3: 0}),
        pytest.param(["rate=0.2"], signal.SIGTERM, {0.2: 6}, marks=pytest.mark.heavy),
        pytest.param(["-m", "rate=0.1,0.2", "hydra.job.chdir=true"], 9, {0.2: 4}, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.skipif(
    sys.version_info >= (3, 14) and not RequirementCache("hydra-core>=1.4"),
    reason="Hydra 1.3 cannot parse a command line on Python 3.14",
)
def test_hydra(arguments, signum, began):
    os.mkdir("src"), os.mkdir("configs")
    Path("src/train.py").write_text(*blocks("Hydra"))
    # Hydra's own names would be the same within a second.
    places = "hydra:\n  run:\n    dir: out/${oc.env:LIFE}\n  sweep:\n    dir: out/${oc.env:LIFE}\n"
    Path("configs/train.yaml").write_text(blocks("Hydra", "yaml")[0] + places)
    _, whole = run("src/train.py", *arguments, LIFE="stock", PL_GRACEFUL="0")
    run("src/train.py", *arguments, end=[0.2, 6, signum], LIFE="first", PL_GRACEFUL_AUTO_RESUME="1")
    assert run("src/train.py", *arguments, LIFE="second", PL_GRACEFUL_AUTO_RESUME="1") == [
        began,
        {rate: whole[rate] for rate in began},
    ]
    job = "1/" if arguments[0].startswith("-") else ""
    assert sorted(os.listdir(f"out/first/{job}checkpoints")) == sorted(os.listdir(f"out/stock/{job}checkpoints"))
    assert not os.path.exists(f"out/second/{job}checkpoints") and os.listdir(f"out/first/{job}csv") == ["version_0"]
    assert list(Path().rglob(".lightning_graceful")) == [Path(".lightning_graceful")]


def test_folds():
    Path("train.py").write_text(*blocks("Folds and sweeps"))
    _, whole = run("train.py", PL_GRACEFUL="0")
    run("train.py", end=[1, 6, signal.SIGKILL])
    assert run("train.py") == [{1: 4, 2: 0}, {fold: whole[fold] for fold in (1, 2)}]


def test_a_spot_instance():
    def on_a_new_machine(name, **options):
        os.mkdir(name), os.chdir(name)
        try:
            return run("../train.py", **options)
        finally:
            os.chdir("..")

    Path("train.py").write_text(*blocks("A spot instance"))
    _, whole = on_a_new_machine("stock", VOLUME=os.path.abspath("other"), PL_GRACEFUL="0")
    on_a_new_machine("first", VOLUME=os.path.abspath("volume"), end=[0, 2, signal.SIGTERM])
    on_a_new_machine("second", VOLUME=os.path.abspath("volume"), end=[0, 10, signal.SIGKILL])
    assert on_a_new_machine("third", VOLUME=os.path.abspath("volume")) == [{0: 8}, whole]
    assert os.listdir("third") == []


def test_a_notebook():
    def execute(cell):
        return client.execute_interactive(cell, timeout=120, stop_on_error=False)["content"]

    set_up, train = blocks("A notebook")
    Path("train.py").write_text(set_up + train)
    _, whole = run("train.py", PL_GRACEFUL="0")
    paths = os.pathsep.join(filter(None, [str(SCRIPTS), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = {"NOTES": os.path.abspath("notes"), "END": json.dumps([0, 6, signal.SIGINT]), "PYTHONPATH": paths}
    kernel, client = start_new_kernel(env=os.environ | env)
    try:
        assert execute(set_up)["status"] == "ok" and execute(train)["ename"] == "KeyboardInterrupt"
        assert execute(train)["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert taken_notes() == [{0: 6}, whole]
