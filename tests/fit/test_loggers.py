"""A continued run's log is that of a run that was never killed. `make test-loggers` installs the other loggers."""

import csv
import json
import os
import shutil
import signal
import sys
import uuid
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning_graceful.lightning.internals.loggers import continuing
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

from support.jobs import Fork, in_new_process, signal_self
from support.training import At, Model, loader, make_trainer

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
}


OPTIONS = {"log_every_n_steps": 2, "max_epochs": 3}


def needs(module):
    return pytest.mark.skipif(find_spec(module) is None, reason=f"{module} is not installed")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name, value in (OFFLINE | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


class Talkative(Model):
    """Also logs past the trainer, which leaves rows in the logger's memory, and with steps of its own."""

    def __init__(self, helper=None):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        self.logger.log_metrics({"direct, with\na break": batch_idx}, step=self.global_step)
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_scalars("pair", {"a": batch_idx}, self.global_step)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_batch", float(batch_idx), on_step=True, on_epoch=False)


def fit(make_logger, stop_at=0, signum=signal.SIGKILL, dirpath=None, make_model=Talkative, reads_log_dir=False):
    torch.manual_seed(0)
    saver = ModelCheckpoint(dirpath, every_n_train_steps=3)
    stop = At("on_before_backward", lambda: signal_self(signum), stop_at)
    trainer = make_trainer(saver, stop, logger=make_logger(), **OPTIONS)
    if reads_log_dir:
        print(trainer.log_dir)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(make_model(), loader(), loader(8), ckpt_path="last")
    return trainer.logger.version, [str(warning.message) for warning in caught]


def killed(make_logger, stop_at, **options):
    assert Fork(fit, make_logger, stop_at, **options).wait() == -signal.SIGKILL


def csv_rows(directory):
    with open(f"{directory}/metrics.csv", newline="") as file:
        return list(csv.DictReader(file))


def events(directory):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    runs = EventMultiplexer(purge_orphaned_data=False).AddRunsFromDirectory(directory).Reload()
    tags = [(run, tag) for run, kinds in runs.Runs().items() for tag in kinds["scalars"]]
    # Sorted, since files of the same second are read in the order of their process ids as text.
    return {(run, tag): sorted((event.step, event.value) for event in runs.Scalars(run, tag)) for run, tag in tags}


FILE_LOGGERS = pytest.mark.parametrize(
    ("logger", "read"),
    [
        pytest.param(CSVLogger, csv_rows, marks=pytest.mark.short, id="csv"),
        pytest.param(TensorBoardLogger, events, marks=needs("tensorboard"), id="tensorboard"),
    ],
)


def reference(logger, read):
    in_new_process(fit, lambda: logger("reference", "", 0))
    return read("reference/version_0")


@FILE_LOGGERS
@pytest.mark.parametrize("version", [None, "named"])
def test_no_step_is_logged_twice_or_left_out(logger, read, version):
    def make_logger():
        return logger("logs", "", version)

    killed(make_logger, 6)  # after the first validation has added columns
    killed(make_logger, 2)  # before this life has saved anything
    killed(make_logger, 5, reads_log_dir=True)
    Fork(fit, make_logger, 2, signal.SIGTERM).wait()
    _, warned = in_new_process(fit, make_logger)
    assert os.listdir("logs") == [version or "version_0"]
    assert read(f"logs/{version or 'version_0'}") == reference(logger, read)
    assert not [text for text in warned if "log" in text.replace("logs/", "")]


@FILE_LOGGERS
def test_a_copy_goes_on_in_its_own_directory_under_a_new_number(logger, read):
    killed(lambda: logger("logs", ""), 9)
    before = read("logs/version_0")
    shutil.copytree("logs/version_0", "copy/version_7")
    assert in_new_process(fit, lambda: logger("copy", ""))[0] == 7
    assert read("copy/version_7") == reference(logger, read) and read("logs/version_0") == before


@FILE_LOGGERS
def test_the_version_is_kept_when_checkpoints_lie_elsewhere_unless_another_run_has_it(logger, read):
    killed(lambda: logger("logs", ""), 6, dirpath="saved")
    killed(lambda: logger("logs", ""), 5, dirpath="saved")
    assert os.listdir("logs") == ["version_0"]
    shutil.rmtree("logs")
    in_new_process(fit, lambda: logger("logs", ""), make_model=Model)
    others = read("logs/version_0")
    assert in_new_process(fit, lambda: logger("logs", ""), dirpath="saved")[0] == 1
    assert read("logs/version_0") == others


def side_files(directory):
    return sorted(Path(directory).glob(".*superseded*"))


@FILE_LOGGERS
def test_what_a_test_logged_after_a_stop_stays_also_across_a_kill(logger, read):
    def stop_and_test():
        stop = At("on_before_backward", lambda: signal_self(signal.SIGTERM), 5)
        trainer = make_trainer(ModelCheckpoint(every_n_train_steps=3), stop, logger=logger("logs", ""), **OPTIONS)
        torch.manual_seed(0)
        with suppress(SystemExit):
            trainer.fit(Talkative(), loader(), loader(8))
        trainer.logger.log_metrics({"test_score": 7.0}, step=5)
        trainer.logger.finalize("success")

    in_new_process(stop_and_test)
    killed(lambda: logger("logs", ""), 1)
    killed(lambda: logger("logs", ""), 4)
    in_new_process(fit, lambda: logger("logs", ""))
    found = read("logs/version_0")
    if logger is CSVLogger:
        assert [row["test_score"] for row in found if row["test_score"]] == ["7.0"]
        found = [row for row in found if not row.pop("test_score")]
    else:
        assert found.pop((".", "test_score")) == [(5, 7.0)]
    assert found == reference(logger, read)


@needs("tensorboard")
def test_another_runs_events_in_the_same_directory_stay():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs/both") as other:
        killed(lambda: TensorBoardLogger("logs", "", "both"), 6)
        other.add_scalar("other", 1.0, 1)
    with SummaryWriter("logs/both") as other:
        other.add_scalar("other", 2.0, 2)
    in_new_process(fit, lambda: TensorBoardLogger("logs", "", "both"))
    found = events("logs/both")
    assert found.pop((".", "other")) == [(1, 1.0), (2, 2.0)] and found == reference(TensorBoardLogger, events)


@pytest.mark.short
def test_rows_that_are_taken_out_are_kept_and_a_plain_stop_takes_none():
    def make_logger():
        return CSVLogger("logs", "")

    Fork(fit, make_logger, 3, signal.SIGTERM, dirpath="saved").wait()
    killed(make_logger, 3, dirpath="saved")
    assert os.listdir("logs") == ["version_0"] and not side_files("logs/version_0")
    before = csv_rows("logs/version_0")
    in_new_process(fit, make_logger, dirpath="saved")
    (side,) = side_files("logs/version_0")
    with side.open(newline="") as file:
        taken = list(csv.DictReader(file))
    assert taken and taken == before[-len(taken) :]


def started(logger):
    logger.log_metrics({"secret": np.float32(1)}, step=0)
    logger.save()
    return make_trainer(logger=logger)


@pytest.mark.short
@pytest.mark.parametrize("version", [np.int64(3), uuid.UUID(int=1), np.str_("secret")], ids=type)
def test_a_position_is_plain_and_a_moved_run_gets_its_directory_back(version):
    old = started(CSVLogger("old", version=version))
    (position,) = positions = continuing.log_positions(old)
    assert type(position["version"]) in (int, str) and json.loads(json.dumps(positions)) == positions
    assert "secret" not in json.dumps(continuing.public_positions(positions))
    new = started(CSVLogger("new", version="today"))
    continuing.relocate_logs(new, continuing.log_roots(old))
    continuing.continue_logs(new, positions, "elsewhere")
    assert new.logger.log_dir == old.logger.log_dir and len(csv_rows(old.logger.log_dir)) == 1


@pytest.mark.short
def test_a_public_position_continues_a_log_around_the_checkpoint_and_cuts_nothing():
    old = started(CSVLogger("logs", ""))
    positions = continuing.public_positions(continuing.log_positions(old))
    started(old.logger)
    for directory, version in (("logs/version_0/checkpoints", 0), ("elsewhere", 1)):
        new = make_trainer(logger=CSVLogger("logs", ""))
        continuing.continue_logs(new, positions, directory)
        continuing.rewind_logs(new, positions, {})
        assert new.logger.version == version and len(csv_rows("logs/version_0")) == 2


@pytest.mark.short
def test_a_csv_log_whose_columns_are_unchanged_is_not_parsed():
    def counting(*args, original=csv.reader):
        for record in original(*args):
            parsed.append(record)
            yield record

    trainer, parsed = started(CSVLogger("logs", "")), []
    with open("logs/version_0/metrics.csv", "ab") as file:
        file.write(b"1,1\r\n" * 1000)
    positions = continuing.log_positions(trainer)
    started(trainer.logger)
    original, csv.reader = csv.reader, counting
    continuing.rewind_logs(trainer, positions, {})
    csv.reader = original
    assert len(parsed) < 10 and len(csv_rows("logs/version_0")) == 1001


@pytest.mark.short
def test_a_deleted_wandb_run_makes_way_for_a_new_one():
    def init(id=None, **_):
        if id == "deleted":
            raise RuntimeError("run deleted was previously created and deleted; try a new run id")
        return SimpleNamespace(id="new")

    sys.modules["wandb"] = SimpleNamespace(init=init, run=None)
    sys.modules["wandb.sdk.lib"] = SimpleNamespace(RunDisabled=dict)
    sys.modules["wandb.wandb_run"] = SimpleNamespace(Run=dict)
    sys.modules[WandbLogger.__module__]._WANDB_AVAILABLE = True
    trainer = make_trainer(logger=WandbLogger())
    with pytest.warns(UserWarning, match="goes on in a new run"):
        continuing.continue_logs(trainer, [{"kind": "WandbLog", "version": "deleted"}], "saved")
    assert trainer.logger.experiment.id == "new"


def test_a_row_cut_in_two_is_dropped_and_lost_rows_are_reported():
    killed(lambda: CSVLogger("logs", ""), 9)
    shutil.copytree(".", copy := f"{os.getcwd()}-copy")
    with open("logs/version_0/metrics.csv", "ab") as file:
        file.write(b'1,"\xc3')
    in_new_process(fit, lambda: CSVLogger("logs", ""))
    assert csv_rows("logs/version_0") == reference(CSVLogger, csv_rows)
    os.chdir(copy)
    os.truncate("logs/version_0/metrics.csv", 0)
    _, warned = in_new_process(fit, lambda: CSVLogger("logs", ""))
    assert [text for text in warned if "metrics.csv lacks some" in text]
    assert csv_rows("logs/version_0")[-1]["step"] == "11"


@needs("mlflow")
def test_mlflow_continues_its_run_unless_the_script_names_one():
    from mlflow import MlflowClient

    def with_address():
        return Talkative(f"<Helper object at 0x{os.getpid():x}>")

    killed(MLFlowLogger, 6, make_model=with_address)
    shutil.copytree("mlruns", "named")
    version, _ = in_new_process(fit, MLFlowLogger, make_model=with_address)
    client = MlflowClient("file:./mlruns")
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert (run.info.run_id, run.info.status) == (version, "FINISHED")
    assert sorted(metric.step for metric in client.get_metric_history(version, "loss_step")) == [1, 3, 3, 5, 7, 9, 11]

    named = MlflowClient("file:named").create_run(run.info.experiment_id).info.run_id
    saved = f"named/{run.info.experiment_id}/{version}/checkpoints"
    assert in_new_process(fit, lambda: MLFlowLogger(save_dir="named", run_id=named), dirpath=saved)[0] == named


@needs("wandb")
def test_wandb_continues_its_run_unless_the_script_names_one():
    def finished(**options):
        import wandb

        version, _ = fit(lambda: WandbLogger(id=options.pop("id", None)), **options)
        wandb.teardown()
        return version

    killed(WandbLogger, 6)
    (saved,) = Path("lightning_logs").glob("*/checkpoints")
    shutil.copytree(saved, "saved")
    assert in_new_process(finished) == saved.parent.name
    assert {path.name.split("-")[-1] for path in Path("wandb").glob("offline-run-*")} == {saved.parent.name}
    assert in_new_process(lambda: fit(lambda: WandbLogger(id="named"), dirpath="saved")[0]) == "named"


@pytest.mark.short
def test_a_kill_while_a_column_is_added_loses_no_row():
    def logger(directory, *args):
        return CSVLogger(directory, *args, flush_logs_every_n_steps=1)

    def fit_until_the_file_is_rewritten():
        def write_header(writer, original=csv.DictWriter.writeheader):
            return signal_self(signal.SIGKILL) if "val_batch" in writer.fieldnames else original(writer)

        csv.DictWriter.writeheader = write_header
        fit(lambda: logger("logs", ""))

    assert Fork(fit_until_the_file_is_rewritten).wait() == -signal.SIGKILL
    in_new_process(fit, lambda: logger("logs", ""))
    assert csv_rows("logs/version_0") == reference(logger, csv_rows)
