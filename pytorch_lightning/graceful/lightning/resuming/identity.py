"""Works out the identity of a Trainer call. Only digests are kept, since a command line can hold secrets."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import torch

from ...base.console import is_notebook_kernel
from ...base.hydra import current_hydra_job
from ...base.log import note_swallowed, swallowing
from ...storage import slurm
from ...storage.header import Identity, digest
from .data_identity import describe_data

_RESUME_NAME = re.compile("resume|ckpt.path", re.IGNORECASE)
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class CallArguments:
    module: object
    datamodule: object
    loaders: object
    ckpt_path: str | None

    def data_digests(self) -> dict[str, str]:
        sources = (self.datamodule, self.loaders, self.module)
        with swallowing("tell what the fit trains on"):
            return describe_data(next(source for source in sources if source is not None))
        return {}


def identify(call: CallArguments, limits: object, run_id: str | None) -> Identity:
    """As that of the first ``fit`` in its process."""
    script, *arguments = [""] if run_id else command_line()
    hyperparameters = {f"data.{name}": value for name, value in _hyperparameters(call.datamodule).items()}
    hyperparameters |= _hyperparameters(call.module)
    writer = _TextWriter(call.ckpt_path)
    return Identity(
        script=digest(repr(os.path.basename(script))),
        arguments=digest(writer.text(list(_without_resume(arguments, call.ckpt_path)))),
        run_id=run_id and digest(repr(run_id)),
        array_task=slurm.array_task(),
        model=digest(type(call.module).__qualname__),
        hyperparameters={
            name: None if writer.asks_for_resume(name, value) else digest(writer.text(value))
            for name, value in hyperparameters.items()
        },
        seed=_seed(),
        data=call.data_digests(),
        launch=digest(repr(list(_without_resume(sys.argv, call.ckpt_path)))),
        ordinal=0,
        sharers=0,
        twins=0,
        turn=0,
        call=digest(repr([limits, *_calling_lines()])),
        attempt=uuid.uuid4().hex[:12],
    )


def command_line() -> list[str]:
    if is_notebook_kernel() or not sys.argv:  # a kernel's arguments change with every start
        return [""]
    job = current_hydra_job()
    return sys.argv if job is None or job.overrides is None else [sys.argv[0], *job.overrides]


def _hyperparameters(owner: object) -> dict[str, object]:
    values = getattr(owner, "hparams", {})
    return {str(name): value for name, value in (values if isinstance(values, Mapping) else vars(values)).items()}


def _seed() -> str | None:
    """torch starts from a random seed of 64 bits, and scripts give it one that NumPy would take too."""
    own = torch.initial_seed()
    seeds = dict.fromkeys(filter(None, [os.environ.get("PL_GLOBAL_SEED"), str(own) if own < 2**32 else None]))
    return digest(" ".join(seeds)) if seeds else None


def _calling_lines() -> list[str]:
    """The script's line that calls ``fit``, and the one that led there. Most edits move them, and leave their text."""
    places = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(sys._getframe()))
    own = (place for place in places if not ("-packages" in place[0] or place[0].startswith((_OURS, _STANDARD))))
    return [linecache.getline(*place).strip() for place in islice(own, 2)]


def _without_resume(arguments: list[str], ckpt_path: str | None) -> Iterator[str]:
    """Leaves out ``--resume``, ``--ckpt_path=x``, and any option whose value has become the ``ckpt_path``."""
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        name, equals, value = argument.partition("=")
        is_option = argument.startswith("-") and not equals
        is_path = ckpt_path is not None and (ckpt_path in (argument, value) or (is_option and following == ckpt_path))
        is_switch = is_option and (following is None or following.startswith("-"))
        is_switch |= value.lower() in ("true", "false", "none", "null")
        if not (is_path or (is_switch and _RESUME_NAME.search(name))):
            yield argument


class _TextWriter:
    """Writes a value as text that is the same in each life of a run."""

    def __init__(self, ckpt_path: str | None) -> None:
        self._ckpt_path, self._hydra = ckpt_path, current_hydra_job()

    def asks_for_resume(self, name: object, value: object) -> bool:
        if isinstance(value, str | os.PathLike):
            return str(value) == self._ckpt_path
        return isinstance(value, bool) and bool(_RESUME_NAME.search(str(name)))

    def text(self, value: object) -> str:
        if isinstance(value, Namespace):
            return f"Namespace({', '.join(f'{key}={text}' for key, text in self._items(vars(value)))})"
        if isinstance(value, Mapping):
            return str(sorted(self._items(value)))
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.text, value)))
        if isinstance(value, list | tuple):
            return str([self.text(item) for item in value[:1000]])
        with swallowing(f"describe a {type(value).__name__}"):
            text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
            return text if self._hydra is None else text.replace(self._hydra.output_directory, "")
        return type(value).__qualname__

    def _items(self, values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
        """What asks for the resume is written as a script's default for it most likely is."""
        for key in values:
            try:
                value = values[key]
            except Exception as error:  # OmegaConf raises for a value that is missing or cannot be resolved
                note_swallowed(error, f"read the hyperparameter {key}")
                value = None
            if self.asks_for_resume(key, value):
                value = False if isinstance(value, bool) else None
            yield str(key), self.text(value)
