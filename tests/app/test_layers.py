"""An unknown Lightning or torch turns off only the layers that need what has changed."""

import signal
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import SettingError, configure, last_report
from lightning_graceful.app.patches import resume as resume_patches
from lightning_graceful.lightning.internals.checkpointing import TrainerFiles
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies.launchers import subprocess_script
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data._utils import worker

from support.jobs import signal_group, signal_self
from support.training import At, Model, Spy, loader, make_trainer, raiser, workers

pytestmark = pytest.mark.short
LAYERS = {"guarded teardown", "safe stops", "workers", "ranks", "continuing runs", "exact resume", "safe saves"}


def layers_that_are_off(because):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        make_trainer(), make_trainer()
    (text,) = [str(warning.message) for warning in warned if "lightning-graceful" in str(warning.message)]
    assert because in text
    return {layer for layer in LAYERS if repr(layer) in text}


def stop_in_second_step(**options):
    model, trainer = Model(), make_trainer(At("on_before_backward", lambda: signal_group(signal.SIGINT), nth=2))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, loader(64, **options))
    assert model.calls["on_train_end"] == 1 and not workers()
    return last_report(trainer)


@pytest.mark.filterwarnings("ignore:off, because")
@pytest.mark.parametrize("setting", [{"autosave": 5}, {"auto_resume": True}, {"stop_timeout": 5}], ids=str)
def test_a_setting_that_needs_a_missing_layer_raises_before_training(setting):
    advance = _TrainingEpochLoop.advance
    _TrainingEpochLoop.advance = lambda self, something_else: advance(self, something_else)
    configure(**setting)
    trainer = make_trainer()
    with pytest.raises(SettingError, match=f"`{next(iter(setting))}` is set, but.*something_else"):
        trainer.fit(Model(), loader())
    assert trainer.global_step == 0


def test_an_older_lightning_is_left_alone():
    pl.__version__, before = "2.3.3", call._call_and_handle_interrupt
    assert layers_that_are_off("needs Lightning 2.4 or later") == LAYERS
    assert call._call_and_handle_interrupt is before


def test_without_safe_points_the_teardown_is_still_guarded():
    advance = _TrainingEpochLoop.advance
    _TrainingEpochLoop.advance = renamed = lambda self, something_else: advance(self, something_else)
    assert layers_that_are_off("takes (self, something_else)") == LAYERS - {"guarded teardown", "safe saves"}
    assert _TrainingEpochLoop.advance is renamed
    assert stop_in_second_step().step == 1


def test_a_missing_seam_of_the_teardown_leaves_only_the_saves():
    before = call._call_and_handle_interrupt, pl.loops._FitLoop.run
    del call._call_strategy_hook
    assert layers_that_are_off("_call_strategy_hook is missing") == LAYERS - {"safe saves"}
    assert (call._call_and_handle_interrupt, pl.loops._FitLoop.run) == before


def test_a_missing_seam_of_the_ranks_costs_one_process_nothing():
    del subprocess_script._launch_process_observer
    assert layers_that_are_off("_launch_process_observer is missing") == {"ranks"}
    assert Path(stop_in_second_step().checkpoint).exists()


def test_an_attribute_that_torch_has_renamed_turns_off_the_workers():
    constructor = torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__
    names = tuple(name.replace("_index_queues", "_task_queues") for name in constructor.__code__.co_names)
    constructor.__code__ = constructor.__code__.replace(co_names=names)
    assert layers_that_are_off("does not use _index_queues") - {"exact resume"} == {"workers"}
    assert stop_in_second_step().step == 2


def test_a_parameter_that_we_do_not_use_may_have_any_name():
    code = worker._worker_loop.__code__
    worker._worker_loop.__code__ = code.replace(co_varnames=("renamed", *code.co_varnames[1:]))
    assert stop_in_second_step(num_workers=1).checkpoint


@pytest.mark.filterwarnings("ignore:hpc_save_path is missing")
def test_where_no_run_is_continued_lightning_still_requeues_a_slurm_job():
    del _CheckpointConnector.hpc_save_path
    handled = []
    _SignalConnector._slurm_sigusr_handler_fn = lambda self, signum, frame: handled.append(signum)
    requeue = At("on_train_batch_end", lambda: signal_self(signal.SIGUSR1))
    stop = At("on_train_batch_end", lambda: signal_self(signal.SIGTERM), nth=3)
    trainer = make_trainer(requeue, stop, plugins=[SLURMEnvironment()])
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(Model(), loader())
    assert (handled, trainer.global_step) == ([signal.SIGUSR1], 3)
    assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_keeper_that_cannot_be_made_fails_no_run():
    resume_patches.Fit, spy = raiser(AttributeError("something private")), Spy()
    with pytest.warns(UserWarning, match="not exact.*something private"):
        make_trainer(spy).fit(Model(), loader())
    assert spy.calls["on_train_batch_end"] == 8


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp_fork", "devices": 2}], ids=["one", "two"])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGHUP])
def test_a_sigterm_exception_that_takes_no_status(signum, options):
    """Lightning's master sets the status itself."""
    SIGTERMException.__init__ = lambda self: SystemExit.__init__(self, 143)
    with pytest.raises(SIGTERMException) as raised:
        make_trainer(At("on_before_backward", lambda: signal_self(signum), nth=2), **options).fit(Model(), loader())
    assert (raised.value.code, raised.value.args) == (128 + signum, (128 + signum,))


def test_a_checkpointer_that_hides_its_directory_fails_no_resume():
    first = make_trainer(max_epochs=1)
    first.fit(Model(), loader())
    first.save_checkpoint("named.ckpt")
    TrainerFiles.directories = lambda self: 1 / 0
    trainer = make_trainer(max_epochs=2)
    trainer.fit(Model(), loader(), ckpt_path="named.ckpt")
    assert trainer.global_step == 2 * first.global_step
