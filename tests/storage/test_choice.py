"""Which file a run goes on from."""

import os
import shutil
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import configure
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from support.jobs import ROOT, Fork, output, signal_self, wait_for
from support.training import At, Model, loader, make_trainer, weights


class Tuned(Model):
    def __init__(self, rate=1):
        super().__init__()
        self.save_hyperparameters()


def fit(*callbacks, resume="last", directory="ckpt", saver=(), rate=1, argv=("train.py",), **options):
    """Returns the step at which it began, and its weights at the end."""
    sys.argv, began = list(argv), []
    pl.seed_everything(0)
    model = Tuned(rate)
    savers = [] if saver is None else [ModelCheckpoint(directory, **dict(saver))]
    note = At("on_train_start", lambda: began.append(trainer.global_step))
    trainer = make_trainer(note, *callbacks, *savers, **{"max_epochs": 3, **options})
    trainer.fit(model, loader(shuffle=True), ckpt_path=resume)
    return began[0] if began else None, weights(model)


def ended(after, signum=signal.SIGKILL, **options):
    Fork(
        fit, At("on_train_batch_start", lambda: signal_self(signum), after + (signum == signal.SIGKILL)), **options
    ).wait()


def start(**options):
    return life(**options)[0]


def life(**options):
    job = Fork(fit, **options)
    result = job.result()
    print(job.output)
    return result


def names(directory="ckpt"):
    return sorted(os.listdir(directory))


@pytest.mark.short
def test_last_is_the_furthest_file_of_any_kind_and_a_finished_run_leaves_what_stock_does():
    whole = Fork(fit, directory="whole").result()[1]
    ended(6, signal.SIGTERM)
    ended(3)
    os.utime("ckpt/epoch=1-step=8.ckpt", (0, 0))
    assert Fork(fit).result() == (8, whole)
    assert names() == names("whole") == ["epoch=2-step=12.ckpt"]
    assert start() == 0


@pytest.mark.parametrize(("steps", "expected"), [(9, 8), (99, 0)], ids=["killed", "finished"])
def test_a_copy_without_hidden_files(steps, expected):
    ended(steps)
    shutil.copytree("ckpt", "copy", ignore=shutil.ignore_patterns(".*"))
    assert start(directory="copy") == expected


def test_a_copy_keeps_its_best_files():
    saver = {"monitor": "loss_epoch", "save_top_k": 2, "mode": "max"}
    Fork(fit, directory="whole", saver=saver).wait()
    ended(9, saver=saver)
    shutil.move("ckpt", "moved")
    assert start(directory="moved", saver=saver) == 8 and names("moved") == names("whole")


def test_a_url():
    with pytest.raises(KeyboardInterrupt):
        fit(At("on_train_batch_end", signal_self, 6), directory="memory://bucket/run")
    assert fit(directory="memory://bucket/run")[0] == 6


def test_a_damaged_file_is_passed_over_and_all_damaged_is_an_error():
    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return fit(directory="copy")[0], [str(each.message) for each in caught if "is damaged" in str(each.message)]

    ended(6, signal.SIGTERM)
    os.truncate("ckpt/interrupted-epoch=1-step=6.ckpt", 999)
    shutil.copytree("ckpt", "copy")
    step, (warning,) = Fork(warned).result()
    assert step == 4 and "interrupted-epoch=1-step=6.ckpt" in warning
    os.truncate("ckpt/epoch=0-step=4.ckpt", 0)
    with pytest.raises(OSError, match=r"no whole checkpoint.*epoch=0-step=4.ckpt"):
        fit()


def test_no_file_is_loaded_to_choose():
    ended(9, saver={"save_top_k": -1})
    loaded, load = [], torch.load
    torch.load = lambda *args, **kwargs: loaded.append(getattr(args[0], "path", "")) or load(*args, **kwargs)
    assert fit(saver={"save_top_k": -1})[0] == 8 and sum(path.endswith(".ckpt") for path in loaded) == 1


def test_a_named_directory_belongs_to_the_same_names_whatever_the_arguments():
    ended(6, signal.SIGTERM, saver={"filename": "a-{epoch}"})
    before = names()
    assert start(saver={"filename": "b-{epoch}"}) == 0 and set(before) < set(names())
    assert start(saver={"filename": "a-{epoch}"}, argv=["train.py", "--resume"], rate=2) == 6


def test_a_file_that_a_hook_saves_under_a_name_of_its_own_is_not_taken():
    export = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("ckpt/ema.ckpt")
    )
    Fork(fit, export, At("on_train_batch_start", lambda: signal_self(signal.SIGKILL), 7)).wait()
    assert start() == 4


def test_the_default_directories_take_the_same_command():
    default = {"directory": None, "logger": True}
    ended(6, signal.SIGTERM, argv=["train.py", "--token", "s3cret"], **default)
    assert not any(b"s3cret" in path.read_bytes() for path in Path().rglob("*.ckpt"))
    assert start(argv=["train.py", "--token", "other"], **default) == 0 and "differs in the arguments" in output()
    assert start(argv=["train.py", "--token", "s3cret", "--ckpt_path", "last"], **default) == 6
    assert names("lightning_logs") == ["version_0", "version_1"]


def test_a_stop_checkpoint_of_format_1_is_found_until_it_is_passed():
    def chosen():
        trainer = make_trainer(At("on_fit_start", sys.exit), ModelCheckpoint("ckpt"))
        with pytest.raises(SystemExit):
            trainer.fit(Model(), loader(), ckpt_path="last")
        return trainer.ckpt_path

    os.mkdir("ckpt")
    path = shutil.copy(ROOT / "tests/fixtures/format-1.ckpt", "ckpt/interrupted-epoch=1-step=7.ckpt")
    assert Path(chosen()).samefile(path)
    Path("ckpt/.interrupted-epoch=1-step=7.ckpt.passed").touch()
    assert chosen() is None


def test_without_exact_resume_a_later_ordinary_file_still_wins():
    configure(exact_resume=False)
    ended(2, signal.SIGTERM)
    ended(7)
    assert start() == 8


def test_without_auto_resume_one_line_says_how_to_continue():
    ended(6, signal.SIGTERM, resume=None)
    assert start(resume=None) == 0 and output().count("To continue this script's unfinished run") == 1
    assert start(resume=None) == 0 and output().count("To continue this script's unfinished run") == 1


@pytest.mark.short
def test_auto_resume_continues_an_unfinished_run_and_starts_a_finished_one_anew():
    configure(auto_resume=True, autosave=1e-6)
    options = {"resume": None, "saver": None, "enable_checkpointing": False}
    ended(6, **options)
    assert names("checkpoints") == ["autosave-epoch=1-step=6.ckpt"]
    assert start(rate=2, **options) == 0 and "differs in the hyperparameter rate" in output()
    began, result = life(**options)
    assert began == 6 and "Continuing this script's unfinished run" in output() and not names("checkpoints")
    assert Fork(fit, **options).result() == (0, result)
    assert Fork(fit, env={"PL_GRACEFUL": "0"}, **options).result() == (0, result)


def test_run_id_stands_for_the_command_line():
    configure(auto_resume=True, run_id="a")
    ended(6, resume=None, argv=["train.py", "monday"])
    assert start(resume=None, argv=["train.py", "tuesday"]) == 4


@pytest.mark.parametrize("resume", [None, "last"])
def test_each_of_two_equal_fits_has_its_own_run(resume):
    def folds(*callbacks):
        first = fit(resume=resume)
        second = fit(*callbacks, resume=resume)
        return first[0], second[0]

    configure(auto_resume=True)
    Fork(folds, At("on_train_batch_end", lambda: signal_self(signal.SIGKILL), 6)).wait()
    assert Fork(folds).result() == (0 if resume else None, 4)


def test_a_run_that_is_alive_is_not_taken_over():
    configure(auto_resume=True)
    pause = At("on_train_batch_end", lambda: (Path("paused").touch(), wait_for(Path("go on").exists)), 6)
    living = Fork(fit, pause, resume=None)
    wait_for(Path("paused").exists)
    assert start(resume=None) == 0 and "still alive" in output()
    Path("go on").touch()
    assert living.result()[0] == 0


def test_a_fit_that_ends_on_another_thread_leaves_this_one_alive():
    has_begun, may_end = threading.Event(), threading.Event()
    wait = At("on_train_start", lambda: (has_begun.set(), may_end.wait()))

    def outlive(other):
        may_end.set()
        other.join()
        Path("paused").touch()
        wait_for(Path("go on").exists)

    def both():
        other = threading.Thread(target=lambda: make_trainer(wait, enable_checkpointing=False).fit(Model(), loader()))
        other.start()
        has_begun.wait()
        return fit(At("on_train_batch_end", lambda: outlive(other), 6), resume=None)

    configure(auto_resume=True)
    living = Fork(both)
    wait_for(Path("paused").exists)
    began = start(resume=None)
    Path("go on").touch()
    assert (living.result()[0], began) == (0, 0) and "still alive" in output()


def test_a_failed_autosave_warns_once_and_training_goes_on():
    class Full(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            raise OSError("no space")

    configure(autosave=1e-6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit(resume=None, saver=None, enable_checkpointing=False, plugins=[Full()])[0] == 0
    assert sum("An autosave failed (OSError: no space)" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(("seconds", "interval"), [(0.1, 60), (3, 300)])
def test_the_automatic_interval_follows_the_time_of_a_save(seconds, interval):
    from lightning_graceful.lightning.saving import autosave

    now = [0]

    def save():
        saves.append(now[0])
        now[0] += seconds

    for broadcast in (None, lambda batches: batches):
        schedule, saves = autosave.Schedule("auto", broadcast, lambda: now[0]), []
        while len(saves) < 2:
            now[0] += 1
            schedule.save_if_due(save)
        assert interval <= round(saves[1] - saves[0] - seconds) <= interval + 1


def test_a_script_that_lists_the_default_directory_after_a_crash_finds_only_checkpoints():
    ended(9, directory=None, logger=CSVLogger("logs", ""))
    assert names("logs/version_0/checkpoints") == ["epoch=1-step=8.ckpt"]
    assert start(directory=None, logger=CSVLogger("logs", "")) == 8
    assert names("logs/version_0/checkpoints") == ["epoch=2-step=12.ckpt"] and not Path(".lightning_graceful").exists()
