"""`make test-slurm` runs these beside a one-node SLURM. The batch scripts are those of docs/clusters.md."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.jobs import ROOT, execute, python, wait_for

pytestmark = pytest.mark.slurm

TRAIN = f"{sys.executable} {ROOT}/tests/cluster/job.py"
ALL_STEPS = list(range(12))
FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}
TASKS = pytest.mark.parametrize("tasks", [1, 2])


@pytest.fixture(autouse=True)
def _own_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_CONF", os.environ["TEST_SLURM_CONF"])
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests:{ROOT}/tests/cluster", prepend=":")
    monkeypatch.syspath_prepend(ROOT / "tests/cluster")
    yield
    for job in slurm("squeue --noheader --format=%A").split():
        slurm(f"scancel --signal=KILL {job}", check=False)
    wait_for(lambda: not slurm("squeue --noheader"))


def slurm(command, script=None, check=True):
    return subprocess.run(command.split(), input=script, text=True, stdout=subprocess.PIPE, check=check).stdout.strip()


def submit(command=f"srun {TRAIN}", tasks=1, options="", pauses=()):
    for step in pauses:
        Path(f"pause-{step}").touch()
    usual = f"--parsable --requeue --open-mode=append --output=log --time=60 --ntasks-per-node={tasks}"
    return Job(slurm(f"sbatch {usual} {options}", f"#!/bin/bash\n{command}\n"))


def steps(name=""):
    return list(map(int, Path(f"steps{name}").read_text().split())) if Path(f"steps{name}").exists() else []


class Job:
    def __init__(self, number, logs="log"):
        self.number, self.logs, self.stops = number, logs, 0

    def field(self, name):
        return re.findall(rf"\b{name}=(\S+)", slurm(f"scontrol show job {self.number}"))

    def log(self):
        return "".join(path.read_text() for path in Path().glob(self.logs))

    def until(self, is_true, what):
        """Gives a requeued job back the time that a test has taken.

        Its wait has to stay: SLURM fails a job that starts in the second in which its credential was revoked.
        """

        def poll():
            if "PENDING" in self.field("JobState"):
                slurm(f"scontrol update job={self.number} TimeLimit=60", check=False)
            return is_true()

        try:
            wait_for(poll, 150, what)
        except AssertionError:
            print(self.log())
            raise

    def interrupt(self, step, command, names=("",)):
        self.until(lambda: all(step in steps(name) for name in names), f"step {step}")
        slurm(command.format(self.number))
        self.stops += len(names)
        wait_for(lambda: self.log().count("stopping after this step") >= self.stops, 120, "the signal")
        os.unlink(f"pause-{step}")

    def end(self):
        """Its state, and how often it was requeued."""
        self.until(lambda: set(self.field("JobState")) <= FINAL_STATES, "the job's end")
        print(self.log())
        return self.field("JobState")[0], int(self.field("Restarts")[0])


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return tmp_path_factory.mktemp("references")


@pytest.fixture
def assert_exact(references):
    def check(tasks=1, name=""):
        assert steps(name) == ALL_STEPS
        directory = references / f"{tasks}-{name}"
        if not directory.exists():
            directory.mkdir()
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(directory)
                submit(tasks=tasks, options=name and f"--array={name}").end()
        assert Path(f"weights{name}").read_text() == (directory / f"weights{name}").read_text()

    return check


@TASKS
def test_the_timed_signal(tasks, assert_exact):
    job = submit(f"srun {TRAIN} last", tasks, "--signal=USR1@300", pauses=[5])
    job.interrupt(5, "scontrol update job={} TimeLimit=5")
    assert job.end() == ("COMPLETED", 1)
    assert_exact(tasks)


@TASKS
@pytest.mark.parametrize(
    ("command", "state"), [("scancel {}", "CANCELLED"), ("scontrol update job={} TimeLimit=1", "TIMEOUT")]
)
def test_a_job_that_is_ended_saves_and_the_next_goes_on(tasks, command, state, assert_exact):
    job = submit(f"srun {TRAIN} last", tasks, pauses=[5])
    job.interrupt(5, command)
    assert job.end() == (state, 0)
    assert submit(f"srun {TRAIN} last", tasks).end() == ("COMPLETED", 0)
    assert os.listdir("lightning_logs") == ["version_0"]
    assert_exact(tasks)


@TASKS
def test_an_outside_requeue(tasks, assert_exact):
    job = submit(tasks=tasks, pauses=[5])
    job.interrupt(5, "scontrol requeue {}")
    assert job.end() == ("COMPLETED", 1)
    assert_exact(tasks)


@TASKS
def test_requeues_of_both_kinds_in_a_row(tasks, assert_exact):
    job = submit(tasks=tasks, pauses=[1, 4, 8])
    job.interrupt(1, "scancel --signal=USR1 {}")
    job.interrupt(4, "scancel --signal=USR1 {}")
    job.interrupt(8, "scontrol requeue {}")
    assert job.end() == ("COMPLETED", 3)
    assert_exact(tasks)


def test_preemption_by_a_more_urgent_job(assert_exact):
    job = submit(pauses=[5])
    job.interrupt(5, "sbatch --partition=urgent --exclusive --output=/dev/null --wrap=true")
    assert job.end() == ("COMPLETED", 1)
    assert_exact()


def test_array_tasks_in_one_directory_keep_apart(assert_exact):
    job = submit(options="--array=1-2", pauses=[5])
    job.interrupt(5, "scancel --signal=USR1 {}", names="12")
    assert job.end() == ("COMPLETED", 1)
    for name in "12":
        assert_exact(name=name)


@pytest.mark.parametrize("command", ["scontrol update job={} TimeLimit=5", "scontrol requeue {}"])
def test_a_batch_script_that_becomes_python(command, assert_exact):
    job = submit(f"exec {TRAIN}", options="--signal=B:USR1@300", pauses=[5])
    job.interrupt(5, command)
    assert job.end() == ("COMPLETED", 1)
    assert_exact()


def submit_with_submitit(function, tasks=1, cluster="slurm"):
    import submitit

    Path("pause-5").touch()
    executor = submitit.AutoExecutor("submitit", cluster=cluster)
    executor.update_parameters(timeout_min=60, tasks_per_node=tasks, slurm_signal_delay_s=300)
    submitted = executor.submit(function)
    return submitted, Job(submitted.job_id, logs="submitit/*.err")


@TASKS
@pytest.mark.parametrize("command", ["scancel --signal=USR2 {}", "scontrol requeue {}"])
def test_submitit(tasks, command, assert_exact):
    from job import Requeueable

    submitted, job = submit_with_submitit(Requeueable(), tasks)
    job.interrupt(5, command)
    assert job.end() == ("COMPLETED", 1) and submitted.results() == ["trained"] * tasks
    assert_exact(tasks)


def test_submitit_learns_that_it_may_not_requeue():
    import submitit
    from job import Unwilling

    submitted, job = submit_with_submitit(Unwilling())
    job.interrupt(5, "scancel --signal=USR2 {}")
    assert job.end() == ("FAILED", 0) and Path("hpc_ckpt_1.ckpt").exists()
    with pytest.raises(submitit.core.utils.FailedJobError, match="checkpoint function returned None"):
        submitted.result()


def test_submitits_local_executor(assert_exact):
    from job import Requeueable

    submitted, job = submit_with_submitit(Requeueable(), cluster="local")
    wait_for(lambda: 5 in steps(), 150, "step 5")
    (task,) = psutil.Process(int(submitted.job_id)).children()
    task.send_signal(signal.SIGUSR2)
    wait_for(lambda: "stopping after this step" in job.log(), what="the signal")
    os.unlink("pause-5")
    wait_for(submitted.paths.result_pickle.exists, 150, "the result")
    assert submitted.result() == "trained"
    assert_exact()


def stop_by_hand(job, target):
    wait_for(lambda: 5 in steps(), 150, "step 5")
    process = target(psutil.Process(job.pid))
    assert process.pid > 1
    process.send_signal(signal.SIGTERM)
    wait_for(lambda: "stopping after this step" in job.printed(), what="the signal")
    os.unlink("pause-5")
    return job.wait()


def test_the_recipe_for_torchrun(assert_exact):
    def start():
        options = "-m torch.distributed.run --nproc-per-node=2 --max-restarts=3"
        return python(*options.split(), ROOT / "tests/cluster/job.py", env={"PL_GRACEFUL_AUTO_RESUME": "1"})

    Path("pause-5").touch()
    assert stop_by_hand(start(), lambda agent: agent) == 1
    assert start().wait(150) == 0
    assert_exact(tasks=2)


def test_the_recipe_for_a_containers_first_process(assert_exact):
    def start():
        container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", f"exec {TRAIN}"]
        return execute(container, env={"PL_GRACEFUL_AUTO_RESUME": "1"})

    Path("pause-5").touch()
    assert stop_by_hand(start(), lambda unshare: unshare.children()[0]) == 143
    assert start().wait(150) == 0
    assert_exact()
