"""Starts ``scripts/ranks.py`` under a launcher, and reads what its ranks have written."""

import json
import os
import traceback
from dataclasses import dataclass
from pathlib import Path

from .jobs import SCRIPTS, Fork, free_port, python

LAUNCHERS = ["ddp", "ddp_spawn", "ddp_fork", "torchrun"]
SCRIPT = SCRIPTS / "ranks.py"


@dataclass
class Ended:
    status: int
    output: str
    ranks: dict
    launcher: dict


def torchrun(*options, **plan):
    return python("-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options, SCRIPT, json.dumps(plan))


def start(launcher, **plan):
    for path in Path().glob("*.json"):
        path.unlink()
    if launcher == "torchrun":
        return torchrun(f"--master-port={free_port()}", f"--nproc-per-node={plan.get('devices', 2)}", **plan)
    if launcher == "preloaded":
        return Fork(run_here, plan | {"strategy": "ddp_fork"})
    return python(SCRIPT, json.dumps(plan | {"strategy": launcher}))


def run_here(plan):
    """``ddp_fork`` without the seconds that a new interpreter takes."""
    from scripts import ranks

    try:
        ranks.main(ranks.Plan(**plan))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def finish(job, quiet=False):
    status = job.wait(100)
    ranks = {int(path.stem[4:]): json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))}
    launcher = json.loads(Path("launcher.json").read_text()) if Path("launcher.json").exists() else None
    if not quiet:
        print(job.output)
    return Ended(status, job.output, ranks, launcher)


def run(launcher, **plan):
    return finish(start(launcher, **plan))


def assert_stopped_together(ended, exception, count=2):
    assert len(ended.ranks) == count
    step = ended.ranks[0]["step"]
    for seen in ended.ranks.values():
        assert (seen["on_exception"], seen["on_train_end"]) == ([exception], 1)
        assert seen["gathered"] == [step] * count and seen["weights"] == ended.ranks[0]["weights"]
    assert ended.launcher["weights"] == ended.ranks[0]["weights"]
    report = ended.launcher["report"]
    assert report["step"] == step and {entry["outcome"] for entry in report["steps"]} == {"done"}
    return report["checkpoint"]
