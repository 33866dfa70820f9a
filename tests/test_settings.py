import os
import signal
import warnings
from datetime import timedelta

import pytest
from lightning_graceful import SettingError, configure
from lightning_graceful.base.settings import current_settings, is_enabled

from support.jobs import signal_self
from support.training import At, Model, Spy, loader, make_trainer

pytestmark = pytest.mark.short


def test_values_are_read_as_people_type_them():
    for text in ("0", " False ", "NO", "off\r\n"):
        os.environ.update(PL_GRACEFUL=text, PL_GRACEFUL_CHECKPOINT=text)
        assert not is_enabled() and not current_settings().checkpoint
    for text in ("1", "TRUE", " yes", "On", ""):
        os.environ.update(PL_GRACEFUL=text, PL_GRACEFUL_CHECKPOINT=text)
        assert is_enabled() and current_settings().checkpoint
    os.environ.update(PL_GRACEFUL_ON_INTERRUPT=" Return ", PL_GRACEFUL_WORKER_TIMEOUT=" 2.5 ")
    assert (current_settings().on_interrupt, current_settings().worker_timeout) == ("return", 2.5)


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("PL_GRACEFUL", "maybe", "true/false"),
        ("PL_GRACEFUL_ON_INTERRUPT", "ignore", "raise, return or exit"),
        ("PL_GRACEFUL_WORKER_TIMEOUT", "1,5", "seconds"),
        ("PL_GRACEFUL_WORKER_TIMEOUT", "nan", "seconds"),
        ("PL_GRACEFUL_RANK_TIMEOUT", "-1", "seconds"),
        ("PL_GRACEFUL_STALL_TIMEOUT", "10 parsecs", "10 min"),
        ("PL_GRACEFUL_STOP_TIMEOUT", "1h 30", "seconds"),
        ("PL_GRACEFUL_AUTOSAVE", "10:00", "off, auto"),
        ("PL_GRACEFUL_STOP_SIGNALS", "USR2,KILL", "USR2,XCPU"),
        ("PL_GRACEFUL_STOP_SIGNALS", "USR3", "USR2,XCPU"),
    ],
)
def test_a_bad_value_is_named_before_training_starts(name, value, accepted):
    os.environ[name] = value
    spy = Spy()
    trainer = make_trainer(spy)
    with pytest.raises(SettingError, match=f"{name} is '{value}'.*{accepted}"):
        trainer.fit(Model(), loader())
    assert not spy.calls


def test_configure_wins_and_changes_nothing_when_it_fails():
    os.environ["PL_GRACEFUL_WORKER_TIMEOUT"] = "9"
    configure(worker_timeout=3)
    with pytest.raises(SettingError, match="rank_timeout"):
        configure(worker_timeout=4, rank_timeout=True)
    assert current_settings().worker_timeout == 3


def test_on_interrupt_return_lets_the_script_go_on():
    configure(on_interrupt="return")
    model, trainer = Model(), make_trainer(At("on_train_batch_end", signal_self))
    assert trainer.fit(model, loader()) is None
    assert trainer.interrupted
    assert trainer.test(model, loader())[0]["test_loss"] > 0


def test_on_interrupt_exit():
    configure(on_interrupt="exit")
    model = Model()
    with pytest.raises(SystemExit) as caught:
        make_trainer(At("on_train_batch_end", signal_self)).fit(model, loader())
    assert caught.value.code == 1
    assert model.calls["on_train_end"] == 1


def test_every_duration_takes_seconds_or_a_unit():
    typed = {"90": 90, "0.5": 0.5, "30s": 30, " 10 min": 600, "1H": 3600, "1h 30m": 5400, "250ms": 0.25, "1e2": 100}
    for name in ("worker_timeout", "rank_timeout", "autosave", "stop_timeout", "stall_timeout"):
        for value, seconds in (typed | {timedelta(minutes=2): 120}).items():
            configure(**{name: value})
            assert getattr(current_settings(), name) == seconds
    for off in ("off", "0", "0s", "None", False):
        configure(autosave=off, stop_timeout=off)
        assert (current_settings().autosave, current_settings().stop_timeout) == (None, None)


def test_signals_go_by_name_or_number():
    for value in ("USR2,XCPU", "sigusr2, sigxcpu", f"{int(signal.SIGUSR2)} XCPU", [signal.SIGUSR2, "XCPU"]):
        configure(stop_signals=value)
        assert current_settings().stop_signals == (signal.SIGUSR2, signal.SIGXCPU)


def test_auto_resume_turns_autosave_on_unless_that_is_set():
    os.environ.update(PL_GRACEFUL_AUTO_RESUME="1", PL_GRACEFUL_RUN_ID=" Fold A ")
    assert (current_settings().autosave, current_settings().run_id) == ("auto", "Fold A")
    os.environ["PL_GRACEFUL_AUTOSAVE"] = "off"
    assert current_settings().autosave is None


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name():
    os.environ["PL_GRACEFUL_AUTORESUME"] = "1"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert not current_settings().auto_resume and not current_settings().auto_resume
    (warning,) = warned
    assert "PL_GRACEFUL_AUTORESUME. Did you mean PL_GRACEFUL_AUTO_RESUME?" in str(warning.message)
