"""Lightning ships the same code under two names. This is the one module that knows them, and their versions."""

from importlib import import_module
from typing import Any, NamedTuple

SUPPORTED_VERSIONS = ((2, 4), (2, 5), (2, 6))


class Namespace(NamedTuple):
    name: str
    fabric: str

    @property
    def version(self) -> str:
        return str(import_module(self.name).__version__)

    @property
    def is_supported(self) -> bool:
        return any(self.version.startswith(f"{major}.{minor}.") for major, minor in SUPPORTED_VERSIONS)

    def get(self, path: str) -> Any:
        """Look up ``module:attribute``. A module starts with ``.`` (Lightning), ``fabric.``, or its full name."""
        module, _, attributes = path.partition(":")
        if module.startswith("."):
            module = self.name + module
        elif module.startswith("fabric."):
            module = self.fabric + module.removeprefix("fabric")
        found = import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
        return found

    def callbacks(self, trainer: Any, *class_names: str) -> list[Any]:
        """The trainer's callbacks of these built-in classes, as far as this version has the classes."""
        module = self.get(".callbacks")
        classes = tuple(getattr(module, name) for name in class_names if hasattr(module, name))
        return [callback for callback in trainer.callbacks if isinstance(callback, classes)]


PYTORCH_LIGHTNING = Namespace("pytorch_lightning", "lightning_fabric")
LIGHTNING = Namespace("lightning.pytorch", "lightning.fabric")
