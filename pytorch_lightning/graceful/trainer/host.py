"""Lightning's private names, behind typed methods."""

from typing import TYPE_CHECKING

from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Host:
    def __init__(self, trainer: "Trainer", lightning: Namespace) -> None:
        self.trainer = trainer
        self.lightning = lightning

    @property
    def is_in_hook(self) -> bool:
        return self.trainer.lightning_module._current_fx_name is not None
