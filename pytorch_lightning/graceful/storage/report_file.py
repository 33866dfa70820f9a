"""Writes the report of an abnormal end as ``shutdown.yaml``."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

import yaml
from fsspec.core import url_to_fs

from ..base.report import Report
from .files import write_whole

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

FORMAT = 2


def write_report(trainer: "Trainer", report: Report) -> None:
    # Not `trainer.log_dir`, which is a collective and falls back on the working directory.
    directory = trainer.logger is not None and (trainer.logger.log_dir or trainer.logger.save_dir)
    if not directory or not trainer.is_global_zero:
        return
    fs, path = url_to_fs(str(directory))
    if not fs.exists(path):  # the call has failed before its logger began, and must use up no `version_N`
        return
    content = {"format": FORMAT, **asdict(report), "workers_left_in_time": report.workers_left_in_time}
    write_whole(os.path.join(directory, "shutdown.yaml"), yaml.safe_dump(content, sort_keys=False).encode())
