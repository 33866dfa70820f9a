"""Becomes the ``sitecustomize`` of a checked script, and so reaches its ranks too, however they are launched.

Lightning is taken over as soon as the script has imported it, and no earlier: scripts set variables before they import
torch. The entry point would be too late, because a logger can go online before there is a Trainer.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


class _TakeOverOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("pytorch_lightning", "lightning.pytorch"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        import_module("lightning_graceful.app.check.takeover").take_over(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TakeOverOnImport())
    with suppress(ImportError):  # the script may start another Python, which lacks the package
        import_module("lightning_graceful.app.check.journal").start_journal()
    # The environment may have a sitecustomize of its own, which this one has hidden.
    sys.path.remove(os.path.dirname(__file__))
    _this = sys.modules.pop(__name__)
    try:
        import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = _this
