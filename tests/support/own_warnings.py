"""Notes each warning of the package's that no test has caught, in whichever forked process it is issued."""

import os
import re
import sys
import warnings

import lightning_graceful

_SOURCE = os.path.dirname(lightning_graceful.__file__)


def note_uncaught(path):
    def show(message, *_):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(_SOURCE):
            with open(path, "a") as file:
                print(" ".join(str(message).split()), file=file)
            print(f"UserWarning: {message}", file=sys.stderr, flush=True)

    warnings.resetwarnings()
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = show


def unexpected(path, test):
    """A test expects one from another process with ``pytest.mark.filterwarnings("ignore:PATTERN")``."""
    patterns = [text.split(":")[1] for mark in test.iter_markers("filterwarnings") for text in mark.args]
    noted = path.read_text().splitlines() if path.exists() else []
    return [text for text in noted if not any(re.search(pattern, text) for pattern in patterns)]
