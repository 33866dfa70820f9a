"""The same command goes on in real projects: with a flag of their own, several fits, or a new directory each time."""

import argparse
import ast
import os
import re
import shlex
import sys
import uuid
from functools import partial
from pathlib import Path

import optuna
import pytest
import pytorch_lightning as pl
import torch
from lightning_graceful import SettingError, configure
from pytorch_lightning.callbacks import LearningRateFinder, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger

from support.jobs import JobFailed, output
from support.scripts import STATE, EndsAt, fit, killed_after, life, names, tree
from support.training import At, Model, loader, make_trainer, raiser, weights

AUTO = {"AUTO_RESUME": 1, "AUTOSAVE": "off"}


class Worsening(Model):
    def train_dataloader(self):
        return loader(shuffle=True)

    def on_train_epoch_end(self):
        self.log("score", float(self.current_epoch))


def printed_id(said):
    return {"RESUME": re.search(r"PL_GRACEFUL_RESUME=(\w+) in front of", said)[1]}


def printed_path(said):
    return ast.literal_eval(re.search(r"ckpt_path=(.*)\)", said)[1])


def in_directory(directory, function, *args, **kwargs):
    os.makedirs(directory, exist_ok=True), os.chdir(directory)
    return function(*args, **kwargs)


def top_two(*callbacks, root="it's out", **options):
    saver = ModelCheckpoint(monitor="score", save_top_k=2)
    return fit(saver, *callbacks, model=Worsening, logger=CSVLogger(root), log_every_n_steps=1, **options)


@pytest.mark.parametrize("line", ["path", pytest.param("id", marks=pytest.mark.short), "id, elsewhere"])
def test_each_printed_line_continues_the_run_with_its_files_and_logs(line):
    whole = life(in_directory, "whole", top_two)
    said = life(in_directory, "ours", top_two, EndsAt(6)).said
    how = {"resume": printed_path(said)} if line == "path" else {"env": printed_id(said)}
    resumed = life(in_directory, "ours", top_two, **how, **({"root": "new"} if "elsewhere" in line else {}))
    assert (resumed.began, resumed.weights, resumed.best) == (6, whole.weights, whole.best)
    assert [name for name in tree("ours") if not ("interrupted" in name or STATE.name in name)] == tree("whole")
    logs = [
        Path(directory, "it's out/lightning_logs/version_0/metrics.csv").read_text() for directory in ("ours", "whole")
    ]
    assert logs[0] == logs[1]


@pytest.mark.parametrize("line", ["path", "id"])
def test_each_printed_line_works_under_lightning_cli(line):
    def command(step):
        logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "my logs", "version": "mine"}}
        defaults = {"logger": logger, "callbacks": [EndsAt(step)], "accelerator": "cpu", "enable_progress_bar": False}
        return weights(LightningCLI(Worsening, seed_everything_default=0, trainer_defaults=defaults).model)

    argv = ["train.py", "fit", "--trainer.max_epochs=3"]
    whole, said = life(in_directory, "whole", command, None, argv=argv), life(command, 6, argv=argv).said
    more = shlex.split(re.search("Resume with: (.*)", said)[1]) if line == "path" else []
    resumed = life(command, None, argv=argv + more, env=None if more else printed_id(said))
    assert resumed.result == whole.result and "Resuming at epoch 1, step 6" in resumed.said


def test_an_id_that_names_no_single_unfinished_run_is_an_error_and_new_starts_afresh():
    run = printed_id(life(fit, EndsAt(6)).said)["RESUME"]
    configure(resume=f"{15 - int(run[0], 16):x}")
    with pytest.raises(JobFailed, match=r"SettingError: .* there is none"):
        life(fit)
    with pytest.raises(SettingError, match="run's id"):
        configure(resume="last")
    configure(resume=" New ")
    assert life(fit, ModelCheckpoint("other"), resume="last").began == life(fit, EndsAt(None), env=AUTO).began == 0
    configure(resume=run[:5].upper())
    assert life(fit, argv=["other.py", "--anything"]).began == 6


class Service(pl.loggers.Logger):
    name = "project"
    version = property(lambda self: vars(self).setdefault("key", uuid.uuid4().hex))
    log_metrics = log_hyperparams = lambda *_, **__: None


@pytest.mark.parametrize("anew", [lambda: {"logger": Service()}, lambda: {"default_root_dir": uuid.uuid4().hex}])
def test_a_script_whose_directory_is_new_each_time_names_the_unfinished_run(anew):
    life(fit, EndsAt(6), env=AUTO, **anew())
    second = life(fit, At("on_train_start", sys.exit), env=AUTO, **anew())
    assert "has another directory" in second.said
    assert life(fit, env=AUTO | printed_id(second.said), **anew()).began == 6


class Configured(Model):
    def __init__(self, arguments):
        super().__init__()
        self.save_hyperparameters(arguments)


@pytest.mark.parametrize(
    ("words", "is_nested"),
    [(["--resume", "last"], False), (["--go-on-from=last"], True), (["--resume-run"], False), (["--resume-run"], True)],
)
def test_a_scripts_own_resume_flag_makes_no_other_run(words, is_nested):
    def script(step):
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate"), parser.add_argument("--resume"), parser.add_argument("--go-on-from")
        parser.add_argument("--resume-run", action="store_true")
        args = parser.parse_args()
        path = args.resume or args.go_on_from or ("last" if args.resume_run else None)
        model = partial(Configured, {"config": vars(args)} if is_nested else args)
        return fit(EndsAt(step), model=model, logger=CSVLogger("logs"), resume=path)

    life(script, 6, argv=["train.py", "--rate", "1"])
    assert life(script, None, argv=["train.py", *words, "--rate", "2"]).began == 0
    assert life(script, None, argv=["train.py", *words, "--rate", "1"]).began == 6


def test_auto_resume_continues_a_run_that_has_branched_from_a_named_file():
    life(fit, ModelCheckpoint("base"), max_epochs=1)
    options = {"resume": "base/epoch=0-step=4.ckpt", "env": AUTO}
    life(fit, ModelCheckpoint("tuned"), EndsAt(7), **options)
    assert life(fit, ModelCheckpoint("tuned"), **options).began == 7


def two_fits(killed=None):
    """The second goes on from the first's model, and from its result."""
    pl.seed_everything(0, verbose=False)
    model, steps = Model(), At(None, None)
    first = make_trainer(steps, logger=CSVLogger("logs"))
    first.fit(model, loader(shuffle=True))
    result = first.callback_metrics["loss_epoch"].item(), os.path.relpath(first.checkpoint_callback.best_model_path)
    make_trainer(killed_after(killed), logger=CSVLogger("logs"), max_epochs=3).fit(model, loader(shuffle=True))
    return steps.calls["on_train_batch_end"], result, weights(model), names("logs/lightning_logs")


@pytest.mark.parametrize("killed", [6, 2], ids=["after its first save", "before"])
def test_a_finished_fit_is_loaded_if_the_script_was_ended_in_a_later_one(killed):
    _, *whole = life(in_directory, "whole", two_fits, env=AUTO).result
    life(two_fits, killed, env=AUTO)
    trained, *resumed = life(two_fits, env=AUTO).result
    assert trained == 0 and resumed[:2] == whole[:2] and (killed == 2 or resumed[2] == whole[2])
    assert life(two_fits, env=AUTO).result[0] == 8  # the script has got to its end since


def test_an_optuna_trial_with_the_same_parameters_continues_and_a_pruned_one_leaves_nothing():
    def sweep(rates, killed=None):
        def objective(trial):
            rate = trial.suggest_categorical("rate", [1, 2, 3])
            pruning = At("on_train_batch_start", raiser(optuna.TrialPruned()), 6 if rate == 2 else 0)
            options = {"model": partial(Configured, {"rate": rate}), "logger": CSVLogger("logs"), "resume": "last"}
            return fit(pruning, killed_after(6 if rate == killed else None), **options).began

        study = optuna.create_study()
        for rate in rates:
            study.enqueue_trial({"rate": rate})
        study.optimize(objective, len(rates))
        return [trial.value for trial in study.trials]

    life(sweep, [1, 2, 3], killed=3)
    assert len(names(STATE)) == 1 and not list(Path().rglob("interrupted*"))
    assert life(sweep, [3, 1]).result == [4, 0]


class Searching(Model):
    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_a_rate_finder_does_not_cancel_a_resume():
    def searching(directory, step):
        finder = LearningRateFinder(1e-4, 0.1, num_training_steps=13, early_stop_threshold=None)
        return fit(finder, ModelCheckpoint(directory), EndsAt(step), model=Searching, resume="last")

    whole = life(searching, "whole", None)
    life(searching, "ckpt", 6)
    resumed = life(searching, "ckpt", None)
    assert (resumed.began, resumed.weights) == (6, whole.weights) and "overrules" not in resumed.said


@pytest.mark.parametrize("is_automatic", [True, False])
def test_fit_again_on_an_interrupted_trainer(is_automatic):
    configure(auto_resume=is_automatic)
    whole = life(fit, ModelCheckpoint("whole"), argv=["whole.py"])
    pl.seed_everything(0)
    model, trainer, data = Model(), make_trainer(EndsAt(6), max_epochs=3), loader(shuffle=True)
    with pytest.raises(SystemExit):
        trainer.fit(model, data)
    trainer.fit(model, data)
    assert (weights(model) == whole.weights) == is_automatic != ("To go on exactly, pass ckpt_path=" in output())


@pytest.mark.parametrize("how", [{"env": AUTO}, {"resume": "last"}], ids=["auto_resume", "last"])
def test_a_script_that_catches_an_error_goes_on_with_a_smaller_batch(how):
    def retrying(**options):
        for size in (4, 2):
            fault = At("on_before_backward", raiser(torch.cuda.OutOfMemoryError()), 7 if size == 4 else 0)
            model, data = partial(Configured, {"batch_size": size}), loader(batch_size=size)
            try:
                return fit(fault, model=model, data=data, logger=CSVLogger("logs"), **options)
            except torch.cuda.OutOfMemoryError:
                continue
        return None

    retried = life(retrying, **how)
    assert (retried.began, retried.step) == (6, 6 + 4 + 8) and "batch size was 4 and is now 2" in retried.said
