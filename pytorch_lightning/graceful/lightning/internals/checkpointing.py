"""Where Lightning keeps a Trainer's checkpoints, what it calls them, and how it reads and writes one."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, cast

from ...base.shadowing import shadowed
from ...storage.catalog import CheckpointDirectory
from ...storage.header import digest
from ...storage.locations import OUR_NAME, REQUEUE_NAME, exists
from .host import Host
from .loggers.continuing import version_directories

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import ModelCheckpoint
    from pytorch_lightning.cli import SaveConfigCallback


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

    def _naming_checkpointers(self) -> "list[ModelCheckpoint]":
        """With a default one in the place of none, for where our own files go."""
        return self._checkpointers() or ([] if self._others() else [self._default])

    def directories(self) -> list[str]:
        """Of the checkpoint callbacks. Our own files go to the first."""
        return [*map(self._directory_of, self._naming_checkpointers()), *(directory for directory, _ in self._others())]

    def _directory_of(self, checkpointer: "ModelCheckpoint") -> str:
        return str(checkpointer.dirpath or checkpointer._ModelCheckpoint__resolve_ckpt_dir(self._trainer))  # type: ignore[attr-defined]

    def named_directories(self) -> list[str]:
        return [str(each.dirpath or self._trainer.default_root_dir) for each in self._checkpointers()]

    def move_to(self, directories: list[str]) -> None:
        """Gives the checkpoint callbacks a run's earlier ``directories()``."""
        for checkpointer, directory in zip(self._naming_checkpointers(), directories, strict=False):
            checkpointer.dirpath = directory

    def name_digests(self) -> list[str]:
        checkpointers = self._naming_checkpointers()
        names = [f"{each.filename} {each.CHECKPOINT_NAME_LAST} {each.FILE_EXTENSION}" for each in checkpointers]
        return list(map(digest, names + [name for _, name in self._others()]))

    def last_names(self) -> list[str]:
        return [each.CHECKPOINT_NAME_LAST for each in self._checkpointers()]

    def candidate_directories(self, *, may_fix_version: bool) -> list[CheckpointDirectory]:
        """Where an earlier life may have saved, oldest first. Asking a logger for its version may start it."""
        found = [CheckpointDirectory(path, _pattern([name], ".ckpt"), is_named=True) for path, name in self._others()]
        for each in self._naming_checkpointers():
            templates = [each.filename or f"{{epoch}}{each.CHECKPOINT_JOIN_CHAR}{{step}}", each.CHECKPOINT_NAME_LAST]
            pattern, depth = _pattern(templates, each.FILE_EXTENSION), 1 + max(name.count("/") for name in templates)
            versions = [] if each.dirpath else version_directories(self._trainer)
            paths = [os.path.join(version, "checkpoints") for version in versions]
            found += [CheckpointDirectory(path, pattern, is_named=False, depth=depth) for path in paths]
            if not versions and (each.dirpath or may_fix_version or not self._trainer.loggers):
                found.append(CheckpointDirectory(self._directory_of(each), pattern, is_named=True, depth=depth))
        return found

    def requeue_directory(self) -> CheckpointDirectory:
        return CheckpointDirectory(str(self._trainer.default_root_dir), REQUEUE_NAME, is_named=False)

    def requeue_path(self) -> str:
        return str(self._trainer._checkpoint_connector.hpc_save_path(self._trainer.default_root_dir))

    @property
    def path_set_by_user(self) -> str | None:
        """Through ``trainer.ckpt_path = …``."""
        connector = self._trainer._checkpoint_connector
        return str(connector._ckpt_path) if connector._user_managed and connector._ckpt_path else None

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

    @contextmanager
    def keeping_loaded(self) -> Iterator[None]:
        """Around a search of the Tuner's, which loads a file of its own and drops what a resume has yet to restore."""
        connector = self._trainer._checkpoint_connector
        checkpoint, path = connector._loaded_checkpoint, connector._ckpt_path
        yield
        if checkpoint:
            connector._loaded_checkpoint, connector._ckpt_path = checkpoint, path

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

    def write_by_itself(self, checkpoint: dict[str, object], path: str) -> None:
        """On any rank, where the strategy writes only on the first."""
        with shadowed(self._trainer.strategy, "save_checkpoint", self._trainer.strategy.checkpoint_io.save_checkpoint):
            self.write(checkpoint, path)

    def newest_of_checkpointers(self) -> str | None:
        saved = [each for each in self._checkpointers() if each._last_checkpoint_saved]
        return max(saved, key=lambda each: each._last_global_step_saved)._last_checkpoint_saved if saved else None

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


def _pattern(templates: list[str], extension: str) -> re.Pattern[str]:
    named = (".*".join(map(re.escape, re.split(r"\{[^}]*\}", template))) for template in templates)
    return re.compile(rf"(?!\.)(?:{'|'.join(named)})(?:.v\d+)?{re.escape(extension)}|{OUR_NAME.pattern}")


def _moved(value: object, old: str, new: str) -> object:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    is_inside = isinstance(value, str) and (value == old or value.startswith((old + "/", old + os.sep)))
    if not is_inside:
        return value
    moved = new + str(value).removeprefix(old)
    # A file that has stayed where it was is still the run's, though the script now writes elsewhere.
    return value if value != old and moved != value and not exists(moved) and exists(str(value)) else moved
