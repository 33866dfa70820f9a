"""torchrun restarts a job whose ranks are killed three times."""

import json
from dataclasses import asdict

import pytest

from support.cases import Case
from support.jobs import ROOT, free_port, python
from support.reruns import assert_agree, inside, read_result, undisturbed

CASE = Case(loaders=[("shuffled", 24)], trainer={"max_epochs": 3}, ranks=2, auto_resume=True, autosave=True)
# Before a batch or an epoch, where the survivor is no further than the autosave.
KILLS = [("kill", 11, 1), ("kill", 18, 0), ("kill", 20, 1)]


def start_agent(number, agents, port):
    trainer = {"strategy": "ddp", "devices": 2 // agents, "num_nodes": agents}
    return python(
        *("-m", "torch.distributed.run", "--max-restarts=6", "--monitor-interval=0.1", "--local-addr=127.0.0.1"),
        *(f"--nnodes={agents}", f"--nproc-per-node={2 // agents}", "--rdzv-backend=c10d", "--rdzv-id=test"),
        *(f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={int(number == 0)}"),
        *("-m", "support.lives", json.dumps([asdict(CASE), KILLS, trainer])),
        # Without the second, agents that restart hang in stock Lightning too.
        env={"PYTHONPATH": str(ROOT / "tests"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    )


@pytest.mark.heavy
@pytest.mark.parametrize("agents", [1, 2])
def test_max_restarts_finishes_the_job_exactly(agents):
    stock, port = undisturbed(CASE, is_stock=True), free_port()
    with inside("killed"):
        jobs = [start_agent(number, agents, port) for number in range(agents)]
        assert [job.wait(170) for job in jobs] == [0] * agents, "\n".join(job.output for job in jobs)
        result = read_result(CASE.ranks)
    starts = [step for (step,) in result.entries("start")]
    assert len(starts) == 4 and starts == sorted(set(starts)) and not result.entries("warning")
    assert_agree(result, stock)
