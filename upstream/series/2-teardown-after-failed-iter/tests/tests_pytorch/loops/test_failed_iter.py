import signal

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


@pytest.mark.parametrize("fn", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize(("exception", "expected"), [(OSError, OSError), (KeyboardInterrupt, SystemExit)])
def test_exception_in_the_first_iter_comes_out(fn, exception, expected, tmp_path):
    class FailingLoader(DataLoader):
        def __iter__(self):
            raise exception

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    trainer = Trainer(default_root_dir=tmp_path, barebones=True, limit_val_batches=0 if fn == "fit" else 1)
    with pytest.raises(expected):
        getattr(trainer, fn)(BoringModel(), FailingLoader(RandomDataset(32, 2)))
    # restoring the handlers is the last step of the teardown
    assert signal.getsignal(signal.SIGTERM) is sigterm_handler
