"""Checks each layer's patches against this Lightning and torch, and applies the layers that fit."""

import threading
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from ..base.log import note_swallowed
from ..base.seam import Mismatch
from ..lightning.internals import seams
from ..lightning.internals.namespace import NEWEST, OLDEST, Namespace
from .patch import CONTINUING, ERRORS, EXACT_RESUME, RANKS, SAFE_SAVES, SAFE_STOPS, TEARDOWN, WORKERS, Patch

# Innermost first: a layer's wrappers go around those before it. Each has its patches, and the layer that it needs.
# They are imported by name, since a module that an unknown version breaks must cost only its own layer.
_LAYERS = {
    TEARDOWN: ("teardown:PATCHES", None),
    SAFE_STOPS: ("stops:SAFE_STOPS", TEARDOWN),
    WORKERS: ("stops:WORKERS", SAFE_STOPS),
    RANKS: ("ranks:PATCHES", SAFE_STOPS),
    SAFE_SAVES: ("saves:PATCHES", None),
    CONTINUING: ("resume:CONTINUING", SAFE_STOPS),
    EXACT_RESUME: ("resume:EXACT_RESUME", CONTINUING),
    ERRORS: ("errors:PATCHES", EXACT_RESUME),
}
_off: dict[Namespace, dict[str, str]] = {}
_shared: set[Patch] = set()
_patching = threading.Lock()


def apply_layers(lightning: Namespace, *, is_on_trial: bool = False) -> dict[str, str]:
    """Returns the layers that are off, each with the reason. Only the first call patches anything."""
    with _patching:
        if lightning not in _off:
            off = _off[lightning] = {}
            for name, (source, needed) in _LAYERS.items():
                try:
                    if needed in off:
                        raise Mismatch(off[needed])
                    if name == EXACT_RESUME and not is_on_trial:
                        _judge_loops(lightning)
                    _apply(lightning, _patches_of(lightning, name, source))
                except Exception as error:
                    note_swallowed(error, f"apply the layer {name!r}")
                    off[name] = str(error) if isinstance(error, Mismatch) else repr(error)
        return _off[lightning]


def _judge_loops(lightning: Namespace) -> None:
    """The other layers can be checked ahead. Whether the loops still count as they did can only be tried."""
    if lightning.release > NEWEST:
        from .probe import verdict

        if not verdict.resumes_exactly(lightning):
            raise Mismatch(
                "a trial on this Lightning did not resume exactly. Runs go on through Lightning's own resume"
            )


def _patches_of(lightning: Namespace, name: str, source: str) -> Sequence[Patch]:
    if lightning.release < OLDEST:
        raise Mismatch("this release needs Lightning {}.{} or later".format(*OLDEST))
    module, _, attribute = source.partition(":")
    patches: Sequence[Patch] = getattr(import_module(f".patches.{module}", __package__), attribute)
    if name != TEARDOWN:
        return patches
    from .calls import entering

    # It gets `apply_layers` because a spawned rank unpickles its Trainer, so that no entry point runs there.
    enter = partial(entering, lightning, apply_layers)
    return (Patch(seams.CALL, enter), *patches)


def _apply(lightning: Namespace, patches: Sequence[Patch]) -> None:
    for patch in [patch for patch in patches if patch.seam.is_present(lightning.get) and patch not in _shared]:
        if patch.wrap is not None:
            patch.seam.patch(lightning.get, patch.wrap)
        if not patch.seam.target.startswith((".", "fabric.")):  # both of Lightning's names use the same torch
            _shared.add(patch)
