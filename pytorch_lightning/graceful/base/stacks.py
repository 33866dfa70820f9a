"""Says where this process's threads are, from any of them."""

import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COLLECTIVES = ("torch.distributed", "torch.autograd", "torch.nn.parallel")


def place_of(thread: int) -> str:
    """The innermost frame of the user's own code, and the innermost of all if that is another."""
    frames = _frames(thread)
    users = [frame for frame in frames if not _is_installed(frame.f_code.co_filename)]
    shown = dict.fromkeys(users[:1] + frames[:1])
    return ", inside ".join(f"{f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for f in shown)


def is_in_collective(thread: int) -> bool:
    """``backward`` counts: that is where DDP waits for the others' gradients."""
    return any(frame.f_globals.get("__name__", "").startswith(_COLLECTIVES) for frame in _frames(thread)[:1])


def all_stacks() -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name} (most recent call last):\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and not thread.name.startswith("lightning-graceful")
    )


def _frames(thread: int) -> list[FrameType]:
    """Innermost first, without ours."""
    innermost = sys._current_frames().get(thread)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)]


def _is_installed(filename: str) -> bool:
    return "-packages" in filename or filename.startswith((sysconfig.get_path("stdlib"), "<frozen"))
