import gc
import importlib


def quick_import(*names):
    """Keeps the garbage collector away from the modules, which saves a third of the time to load and leave torch."""
    gc.disable()
    for name in names:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
