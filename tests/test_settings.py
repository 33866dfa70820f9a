import os

import pytest
from lightning_graceful import SettingError, configure
from lightning_graceful.configuration import current_settings, is_enabled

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


@pytest.mark.fault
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
