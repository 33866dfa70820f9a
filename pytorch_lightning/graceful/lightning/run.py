"""A run whose host is a Trainer."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, cast

from ..base.settings import Settings
from ..control import run as control
from .internals.hooks import Hooks
from .internals.host import Host
from .internals.leftovers import Leftovers
from .internals.namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Run(control.Run):
    host: Host
    hooks: Hooks
    leftovers: Leftovers

    def __init__(self, trainer: "Trainer", lightning: Namespace, settings: Settings, signals: Collection[int]) -> None:
        self.trainer = trainer
        self.lightning = lightning
        host = Host(trainer, lightning)
        super().__init__(host, Hooks(host), Leftovers(host), settings, signals)


current_run = cast(Callable[[], Run | None], control.current_run)
