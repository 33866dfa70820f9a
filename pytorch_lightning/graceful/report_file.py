"""Writes the report of an abnormal end as ``shutdown.yaml``."""

import os
from dataclasses import asdict
from typing import Any

import yaml
from fsspec.core import url_to_fs

from .checkpoints.files import write_whole
from .stopping.report import Report

FORMAT = 1


def write_report(trainer: Any, report: Report) -> None:
    # Not `trainer.log_dir`, which is a collective and falls back on the working directory.
    directory = trainer.logger is not None and (trainer.logger.log_dir or trainer.logger.save_dir)
    if not directory or not trainer.is_global_zero:
        return
    fs, path = url_to_fs(str(directory))
    fs.makedirs(path, exist_ok=True)
    content = {"format": FORMAT, **asdict(report), "workers_left_in_time": report.workers_left_in_time}
    write_whole(os.path.join(directory, "shutdown.yaml"), yaml.safe_dump(content, sort_keys=False).encode())
