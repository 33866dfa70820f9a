"""Writes the report of an abnormal end as ``shutdown.yaml``."""

import os
from dataclasses import asdict

import yaml
from fsspec.core import url_to_fs

from ..base.report import Report
from .files import write_whole

FORMAT = 2


def write_report(directory: str, report: Report) -> None:
    fs, path = url_to_fs(directory)
    if not fs.exists(path):  # the call has failed before its logger began, and must use up no `version_N`
        return
    content = {"format": FORMAT, **asdict(report), "workers_left_in_time": report.workers_left_in_time}
    write_whole(os.path.join(directory, "shutdown.yaml"), yaml.safe_dump(content, sort_keys=False).encode())
