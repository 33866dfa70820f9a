"""Starts ``scripts/ranks.py`` under a launcher, and reads what its ranks have written."""

import json
import os
import subprocess
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from pytorch_lightning.strategies.launchers import subprocess_script

from .jobs import SCRIPTS, Fork, exit_as_python, free_port, python

# Each process of these takes seconds to import Lightning. The other launchers fork theirs from the test.
NEW_INTERPRETERS = ["ddp", "ddp_spawn", "torchrun"]
SCRIPT = SCRIPTS / "ranks.py"


@dataclass
class Ended:
    status: int
    output: str
    ranks: dict
    launcher: dict


def _passing(plan):
    """Each life's plan is another, and a life with other arguments would be a branch."""
    return {"RANKS_PLAN": json.dumps(plan)}


def torchrun(*options, **plan):
    return python("-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options, SCRIPT, env=_passing(plan))


def start(launcher, **plan):
    for path in Path().glob("*.json"):
        path.unlink()
    if launcher == "torchrun":
        return torchrun(f"--master-port={free_port()}", f"--nproc-per-node={plan.get('devices', 2)}", **plan)
    if launcher == "preloaded":
        return Fork(run_as_script, plan | {"strategy": "ddp_fork"})
    if launcher == "preloaded ddp":
        return Fork(run_as_script, plan)
    return python(SCRIPT, env=_passing(plan | {"strategy": launcher}))


def run_here(plan):
    """``ddp_fork`` without the seconds that a new interpreter takes."""
    from scripts import ranks

    sys.argv = [str(SCRIPT)]
    try:
        ranks.main(ranks.Plan(**plan))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def fork_children(main):
    """Makes Lightning's own ``ddp`` launcher fork its children, where it would start the script again."""

    class Forked(subprocess.Popen):
        def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
            self.pid, self._child_created = os.fork(), True
            if self.pid == 0:
                os.environ.update(env)
                exit_as_python(main)

    subprocess_script.subprocess = SimpleNamespace(Popen=Forked)


def run_as_script(plan):
    from scripts import ranks

    sys.argv = [str(SCRIPT)]
    main = partial(ranks.main, ranks.Plan(**plan))
    fork_children(main)
    exit_as_python(main)


def environments(count):
    shared = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count), "NODE_RANK": "0"}
    return [shared | {"LOCAL_RANK": str(rank)} for rank in range(count)]


def start_each(count=2, env=lambda rank: {}, **plan):
    """One job for each rank, as a scheduler starts them."""
    plan["devices"] = count
    return [Fork(run_as_script, plan, env=own | env(rank)) for rank, own in enumerate(environments(count))]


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
