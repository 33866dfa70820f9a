"""Where Lightning keeps a Trainer's checkpoints, what it calls them, and how it reads and writes one."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import torch.distributed as dist

from ...storage.catalog import OUR_NAME, REQUEUE_NAME, CheckpointDirectory
from .host import Host
from .loggers.continuing import version_directories

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import ModelCheckpoint
    from pytorch_lightning.cli import SaveConfigCallback

T = TypeVar("T")


class TrainerFiles:
    def __init__(self, host: Host) -> None:
        self._host, self._trainer, self._pl = host, host.trainer, host.pl

    def _checkpointers(self) -> "list[ModelCheckpoint]":
        kind = self._pl.callbacks.ModelCheckpoint
        return [each for each in self._trainer.checkpoint_callbacks if isinstance(each, kind)]

    def _others(self) -> list[tuple[str, str]]:
        """The directories and file names of other checkpoint callbacks, which keep Lightning from adding its own."""
        others = (vars(each) for each in self._trainer.checkpoint_callbacks if each not in self._checkpointers())
        return [(str(each["dirpath"]), str(each.get("filename"))) for each in others if each.get("dirpath")]

    @property
    def has_checkpointer(self) -> bool:
        return bool(self._checkpointers() or self._others())

    @property
    def resumes_by_itself(self) -> bool:
        kind = self._pl.callbacks.OnExceptionCheckpoint
        return any(isinstance(each, kind) for each in self._trainer.checkpoint_callbacks)

    @cached_property
    def _default(self) -> "ModelCheckpoint":
        return cast("ModelCheckpoint", self._pl.callbacks.ModelCheckpoint())

    def directory(self) -> str:
        """For our own files."""
        if others := not self._checkpointers() and self._others():
            return others[0][0]
        return self._directory_of((self._checkpointers() or [self._default])[0])

    def _directory_of(self, checkpointer: "ModelCheckpoint") -> str:
        return str(checkpointer.dirpath or checkpointer._ModelCheckpoint__resolve_ckpt_dir(self._trainer))  # type: ignore[attr-defined]

    def names(self) -> list[str]:
        checkpointers = self._checkpointers() or [self._default] * (not self._others())
        names = [f"{each.filename} {each.CHECKPOINT_NAME_LAST} {each.FILE_EXTENSION}" for each in checkpointers]
        return names + [name for _, name in self._others()]

    def shelves(self, is_only_a_glance: bool) -> list[CheckpointDirectory]:
        """Oldest first. A logger's version must stay open until it is known which run goes on."""
        shelves = [
            CheckpointDirectory(directory, _pattern([name], ".ckpt"), True) for directory, name in self._others()
        ]
        for each in self._checkpointers() or [self._default] * (not shelves):
            templates = [each.filename or f"{{epoch}}{each.CHECKPOINT_JOIN_CHAR}{{step}}", each.CHECKPOINT_NAME_LAST]
            names, depth = _pattern(templates, each.FILE_EXTENSION), 1 + max(map(_slashes, templates))
            versions = [] if each.dirpath else version_directories(self._trainer)[-3 * is_only_a_glance :]
            shelves += [
                CheckpointDirectory(os.path.join(version, "checkpoints"), names, False, depth) for version in versions
            ]
            if not versions and (each.dirpath or not (is_only_a_glance and self._trainer.loggers)):
                shelves.append(CheckpointDirectory(self._directory_of(each), names, True, depth))
        return shelves

    def requeue_shelf(self) -> CheckpointDirectory:
        return CheckpointDirectory(str(self._trainer.default_root_dir), REQUEUE_NAME, False)

    def requeue_path(self) -> str:
        return str(self._trainer._checkpoint_connector.hpc_save_path(self._trainer.default_root_dir))

    def loaded(self) -> tuple[Mapping[str, object], str]:
        """What Lightning has read for its resume, which may be nothing, and from where."""
        connector = self._trainer._checkpoint_connector
        return connector._loaded_checkpoint, str(connector._ckpt_path)

    @contextmanager
    def as_if_not_resumed(self) -> Iterator[None]:
        connector = self._trainer._checkpoint_connector
        path, connector._ckpt_path = connector._ckpt_path, None
        try:
            yield
        finally:
            connector._ckpt_path = path

    def dump(self) -> dict[str, object]:
        return self._trainer._checkpoint_connector.dump_checkpoint(False)

    def write(self, checkpoint: dict[str, object], path: str) -> None:
        try:
            self._trainer.strategy.save_checkpoint(checkpoint, path)
        finally:
            # AsyncCheckpointIO writes on one background thread, and keeps its error for later.
            writer = vars(self._trainer.strategy.checkpoint_io)
            if writer.get("_executor") is not None:
                writer["_executor"].submit(int).result()
                error, writer["_error"] = writer.get("_error"), None
                if error is not None:
                    raise error

    def gather(self, value: T, is_for_all: bool = False) -> list[T]:
        """Every rank's value, on rank 0 or on all ranks. The others get an empty list."""
        trainer = self._trainer
        if trainer.world_size == 1 or not dist.is_initialized():
            return [value]
        values = [value] * trainer.world_size if trainer.is_global_zero or is_for_all else []
        if is_for_all:
            dist.all_gather_object(values, value)
        else:
            dist.gather_object(value, values or None)
        return values

    @property
    def is_written_by_each_rank(self) -> bool:
        return isinstance(self._trainer.strategy, self._pl.strategies.DeepSpeedStrategy)

    def take_over_checkpointers(self, checkpoint: Mapping[str, object], later: str | None) -> None:
        """Lightning forgets the best files of a directory that has moved, and cannot know of ``later`` ones."""
        states = cast("dict[str, dict[str, object]]", checkpoint.get("callbacks", {}))
        newer = states if later is None else self._trainer.strategy.checkpoint_io.load_checkpoint(later)["callbacks"]
        for each in self._checkpointers():
            if each.state_key in newer:
                old = newer[each.state_key].get("dirpath")
                states[each.state_key] = cast(
                    "dict[str, object]", _moved(newer[each.state_key], str(old), str(each.dirpath))
                )

    def _config_savers(self) -> "list[SaveConfigCallback]":
        """By name, since the module needs jsonargparse."""
        callbacks = cast("list[SaveConfigCallback]", self._host.callbacks)
        return [each for each in callbacks if any(kind.__name__ == "SaveConfigCallback" for kind in type(each).__mro__)]

    @property
    def is_run_by_cli(self) -> bool:
        return bool(self._config_savers()) and "fit" in sys.argv[1:]

    def allow_old_config(self) -> None:
        """LightningCLI refuses a log directory that has a config file, as a continued run's has."""
        for callback in self._config_savers():
            callback.overwrite = True


def _slashes(template: str) -> int:
    return template.count("/")


def _pattern(templates: list[str], extension: str) -> re.Pattern[str]:
    named = (".*".join(map(re.escape, re.split(r"\{[^}]*\}", template))) for template in templates)
    return re.compile(rf"(?!\.)(?:{'|'.join(named)})(?:.v\d+)?{re.escape(extension)}|{OUR_NAME.pattern}")


def _moved(value: object, old: str, new: str) -> object:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    is_inside = isinstance(value, str) and (value == old or value.startswith((old + "/", old + os.sep)))
    return new + str(value).removeprefix(old) if is_inside else value
