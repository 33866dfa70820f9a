"""What this package does for itself must cost a run nothing."""

import copy
import faulthandler
import multiprocessing.util
import os
import pickle
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning_graceful import last_report
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from support.jobs import ROOT, signal_self, wait_for
from support.training import At, Model, Spy, loader, make_trainer, raiser

pytestmark = pytest.mark.short


def test_a_module_with_an_update_count_is_no_metric():
    model = Model()
    model.net._update_count = 0
    trainer = make_trainer(At("on_validation_batch_end", signal_self, nth=6))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, loader(), loader())
    assert {step.outcome for step in last_report(trainer).steps} == {"done"}


@pytest.mark.parametrize("clock", ["monotonic", "perf_counter"])
def test_a_test_that_scripts_a_clock_gets_all_of_its_readings(clock):
    readers, real = set(), getattr(time, clock)

    def read():
        readers.add(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return real()

    with mock.patch.object(time, clock, read):
        make_trainer(enable_checkpointing=True).fit(Model(), loader(num_workers=1), loader())
    assert "lightning_graceful" not in readers


def test_a_wrapper_of_torch_save_sees_only_checkpoints():
    with mock.patch("torch.save", wraps=torch.save) as save:
        make_trainer(pl.callbacks.ModelCheckpoint("saved", save_top_k=-1)).fit(Model(), loader())
    assert save.call_count == len(os.listdir("saved")) > 0


def test_an_error_in_working_out_the_next_shutdown_step_skips_no_hook():
    class Unlistable(CSVLogger):
        is_gone = False

        def __getattribute__(self, name):
            if name == "finalize" and Unlistable.is_gone:
                raise OSError("the storage is gone")
            return super().__getattribute__(name)

    def stop():
        Unlistable.is_gone = True
        signal_self()

    spy = Spy()
    trainer = make_trainer(At("on_train_batch_end", stop), spy, logger=Unlistable("logs"))
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.fit(Model(), loader(num_workers=1))
    assert spy.calls["on_train_end"] == 1 and str(caught.value.__context__.__cause__) == "the storage is gone"
    assert [worker.fate for worker in last_report(trainer).workers] == ["left"]


def test_a_configuration_error_uses_up_no_version():
    model = Model()
    model.automatic_optimization = False
    with pytest.raises(MisconfigurationException):
        make_trainer(logger=CSVLogger("logs"), gradient_clip_val=1).fit(model, loader())
    assert not Path("logs").exists()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.fault("DataLoader worker.*Aborted")
@pytest.mark.forks
def test_a_worker_that_crashes_after_its_work_costs_no_result(persistent):
    second = multiprocessing.Value("i")

    def abort_after_the_second():
        """torch sees a crash only until it has joined that worker, and it joins them in order."""
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda: second.value and psutil.Process(second.value).status() == psutil.STATUS_ZOMBIE)
        os.abort()

    def abort_at_exit(worker_id):
        if worker_id:
            second.value = os.getpid()
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        multiprocessing.util.Finalize(None, os.abort if worker_id else abort_after_the_second, exitpriority=0)

    data = loader(num_workers=2, persistent_workers=persistent, worker_init_fn=abort_at_exit)
    with pytest.warns(UserWarning, match=f"crashed after its work was done.*{signal.SIGABRT.name}"):
        assert len(make_trainer().predict(Model(), data)) == 4


def clone(trainer, pl_module, *args):
    for copied in (pickle.loads(pickle.dumps(trainer.profiler)), copy.deepcopy(trainer.profiler)):
        with copied.profile("an action"):
            pl_module.calls["cloned"] += b"lightning_graceful" not in pickle.dumps(trainer.profiler)


def test_a_hook_can_pickle_what_we_watch():
    model = Model()
    make_trainer(pl.callbacks.LambdaCallback(on_train_start=clone, on_train_end=clone)).fit(model, loader())
    assert model.calls["cloned"] == 4


@pytest.mark.parametrize("version", [1, 2])
def test_the_report_keeps_the_fields_of_every_format(version):
    trainer = make_trainer(At("on_train_batch_end", raiser(ValueError())), logger=CSVLogger("logs"))
    with pytest.raises(ValueError):
        trainer.fit(Model(), loader(num_workers=1))
    new = yaml.safe_load(Path(trainer.logger.log_dir, "shutdown.yaml").read_text())
    old = yaml.safe_load((ROOT / f"tests/fixtures/shutdown-{version}.yaml").read_text())
    assert old["format"] == version and (set(old) == set(new) if version == new["format"] else set(old) < set(new))
    assert all(set(old[name][0]) == set(new[name][0]) for name in ("steps", "workers"))
    assert all(old[name] == new[name] for name in ("call", "reason", "signal", "exception", "epoch", "step"))


def test_a_sigterm_that_a_library_has_noted_on_the_trainer_stays_noted():
    trainer = make_trainer(
        At("on_train_batch_end", lambda: setattr(trainer._signal_connector, "received_sigterm", True))
    )
    with pytest.raises(SystemExit):
        trainer.fit(Model(), loader())
    assert trainer.received_sigterm
