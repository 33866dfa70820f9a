import signal
from unittest.mock import Mock

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel


@pytest.mark.parametrize(
    ("hook", "hook_exit", "code"),
    [("setup", None, 1), ("on_fit_start", None, 1), ("on_train_batch_start", SystemExit(99), 99)],
)
def test_sigint_handler_is_restored(hook, hook_exit, code, tmp_path):
    """Test that SIGINT is ignored during the shutdown and no longer, however early or badly the run ends."""
    during_shutdown = []

    def on_exception(*_):
        during_shutdown.append(signal.getsignal(signal.SIGINT))
        if hook_exit:
            raise hook_exit

    callback = LambdaCallback(on_exception=on_exception, **{hook: lambda *_, **__: signal.raise_signal(signal.SIGINT)})
    handler = Mock(side_effect=KeyboardInterrupt)
    previous = signal.signal(signal.SIGINT, handler)
    with pytest.raises(SystemExit) as exc_info:
        Trainer(default_root_dir=tmp_path, barebones=True, callbacks=callback).fit(BoringModel())

    assert signal.signal(signal.SIGINT, previous) is handler, "SIGINT is still ignored"
    assert during_shutdown == [signal.SIG_IGN]
    assert exc_info.value.code == code
