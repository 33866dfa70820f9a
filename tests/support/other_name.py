"""Makes the tests' ``import pytorch_lightning`` mean ``lightning.pytorch``, which is a second copy of the same code."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


class _Alias:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if name.partition(".")[0] in _NAMES else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        package, dot, rest = module.__name__.partition(".")
        sys.modules[module.__name__] = import_module(_NAMES[package] + dot + rest)


def use_other_name():
    sys.meta_path.insert(0, _Alias())
