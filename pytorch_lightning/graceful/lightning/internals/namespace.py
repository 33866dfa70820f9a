"""Lightning ships the same code under two names. This is the one module that knows them, and their versions."""

import re
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

OLDEST, NEWEST = (2, 4), (2, 6)


@dataclass(frozen=True)
class Namespace:
    name: str
    fabric_name: str

    if TYPE_CHECKING:  # the type checker takes either name for the first
        import lightning_fabric as fabric
        import pytorch_lightning as pl
    else:
        pl = property(lambda self: import_module(self.name))
        fabric = property(lambda self: import_module(self.fabric_name))

    @property
    def version(self) -> str:
        return str(import_module(self.name).__version__)

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    def get(self, path: str) -> object:
        """Look up ``module:attribute``. A module starts with ``.`` (Lightning), ``fabric.``, or its full name."""
        module, _, attributes = path.partition(":")
        if module.startswith("."):
            module = self.name + module
        elif module.startswith("fabric."):
            module = self.fabric_name + module.removeprefix("fabric")
        found: object = import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
        return found


PYTORCH_LIGHTNING = Namespace("pytorch_lightning", "lightning_fabric")
LIGHTNING = Namespace("lightning.pytorch", "lightning.fabric")
