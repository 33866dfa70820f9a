"""Runs a case again after each of its faults, and compares all that it did and left with an undisturbed run."""

import csv
import os
import random
import shutil
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning_graceful.app.check.checksum import checksum
from lightning_graceful.storage.header import header_in

from .cases import draw_case
from .jobs import Fork
from .lives import CRASHES, FILE_FAULTS, STOPS, diary, live

WEIGHTS_ONLY = torch.__version__ >= "2.13"  # older torch pickles a method with the state of SWALR


@dataclass
class Result:
    """``diaries`` has one list of entries for each rank."""

    diaries: list
    weights: list
    rows: list
    files: dict
    best: str
    hooks: int
    changes: int

    def entries(self, kind, rank=0):
        return [entry[1:] for entry in self.diaries[rank] if entry[0] == kind]


@contextmanager
def inside(directory):
    before = os.getcwd()
    shutil.rmtree(directory, ignore_errors=True)
    os.mkdir(directory)
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


def read_result(ranks):
    diaries = [diary(rank) for rank in range(ranks)]
    ends = [next(entry for entry in reversed(entries) if entry[0] == "end") for entries in diaries]
    _, _, logs, checkpoints, best, hooks, changes = ends[0]
    with open(Path(logs, "metrics.csv")) as file:
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
    return Result(diaries, [end[1] for end in ends], rows, read_files(checkpoints or logs), best, hooks, changes)


def read_files(directory):
    """Without the empty files of a life that was killed as it began a save, which no later life can tell to be dead."""
    paths = [path for path in Path(directory).rglob("*") if "interrupted" not in path.name]
    saved = {path: torch.load(path, weights_only=WEIGHTS_ONLY) for path in paths if path.suffix == ".ckpt"}
    files = {path.name: (each["global_step"], checksum(each["state_dict"])) for path, each in saved.items()}
    markers = {f".unfinished-{header['run']}" for header in map(header_in, saved.values()) if header}
    hidden = [path for path in paths if path.name.startswith(".")]
    return files | {path.name: None for path in hidden if path.stat().st_size or path.name in markers}


def undisturbed(case, is_stock=False):
    with inside("stock" if is_stock else "undisturbed"):
        Fork(live, case, env={"PL_GRACEFUL": str(int(not is_stock))}).result()
        return read_result(case.ranks)


def _live_until_fault(case, faults):
    try:
        live(case, faults)
    except BaseException:
        traceback.print_exc()


def _furthest_saved_step():
    paths = filter(Path.exists, Path().rglob("[!.]*.ckpt"))  # a link can have lost its file
    steps = [torch.load(path, weights_only=WEIGHTS_ONLY)["global_step"] for path in paths]
    return max(steps, default=0)


def story(diaries):
    return [entry for entries in diaries for entry in entries if entry[0] in ("start", "fault")]


def disturbed(case, faults):
    with inside("disturbed"):
        for _ in range(len(faults) + 1):
            saved, before = _furthest_saved_step(), [len(diary(rank)) for rank in range(case.ranks)]
            was_finished = ["trained"] in diary()
            job = Fork(_live_until_fault, case, faults)
            job.wait()
            entries = [entry for rank, count in enumerate(before) for entry in diary(rank)[count:]]
            starts = {entry[1] for entry in entries if entry[0] == "start"}
            assert starts <= {saved} or was_finished, f"step {saved} was saved, but it went on from {starts}"
            if sum(entry[0] == "end" for entry in entries) == case.ranks:
                return read_result(case.ranks)
            assert any(entry[0] == "fault" for entry in entries), f"it failed by itself:\n{job.output[-5000:]}"
    raise AssertionError(f"the run never finished:\n{job.output}")


def assert_equal(name, got, expected):
    for number, (one, other) in enumerate(zip(got, expected, strict=False)):
        assert one == other, f"{name} {number} is\n  {one}\nand should be\n  {other}"
    assert len(got) == len(expected), f"there are {len(got)} {name} entries, and should be {len(expected)}"


def assert_agree(got, expected):
    """A batch may come twice only after a crash."""
    faults = {fault[0] for rank in range(len(got.diaries)) for fault in got.entries("fault", rank)}
    may_repeat = not faults.isdisjoint(CRASHES)
    for rank in range(len(expected.diaries)):
        batches = got.entries("batch", rank)
        if may_repeat:
            batches = list(map(list, dict.fromkeys(map(tuple, batches))))
        assert_equal(f"rank {rank}'s batch", batches, expected.entries("batch", rank))
    assert got.weights == expected.weights, "the final weights differ"
    assert_equal("logged row", got.rows, expected.rows)
    # As in stock, a kill between a save and the removal of the file that it replaces leaves both.
    spare = set() if faults.isdisjoint({"kill soon", *FILE_FAULTS}) else got.files.keys() - expected.files.keys()
    files = {name: file for name, file in got.files.items() if not (name in spare and name.startswith("epoch="))}
    if may_repeat:  # the rows that were logged between the checkpoint and the crash are kept
        files = {name: file for name, file in files.items() if not name.startswith(".metrics.csv.superseded-")}
    assert files == expected.files, f"the files are\n  {got.files}\nand should be\n  {expected.files}"
    assert got.best == expected.best, f"the best model is {got.best!r}, and should be {expected.best!r}"


class IncompleteFile(AssertionError):
    """After a crash, the furthest file was an ordinary one that lacks something, and the resume said so."""


_LACKS = {
    "saved within an accumulation": "an accumulation",
    "the other ranks' state": "a rank's death in a save",
    "generators and other state of": "a rank's death",
}


def assert_exact(case, faults, expected):
    got = disturbed(case, faults)
    has_crashed = any(kind in CRASHES for kind, *_ in faults)
    for words, cause in _LACKS.items():
        if has_crashed and any(words in text for (text,) in got.entries("warning")[:1]):
            raise IncompleteFile(cause)
    try:
        assert not got.entries("warning"), got.entries("warning")
        assert_agree(got, expected)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{story(got.diaries)}") from None
    return got


def _trial(chooser, ranks, kinds):
    case, faults = draw_case(chooser, ranks), []
    try:
        stock = undisturbed(case, is_stock=True)
        whole = undisturbed(case)
        assert_agree(whole, stock)
        count = chooser.randint(1, 5)
        for kind in chooser.choices(kinds, k=count):
            places, rank = (whole.changes, 0) if kind in FILE_FAULTS else (whole.hooks, chooser.randrange(ranks))
            faults.append((kind, chooser.randint(1, max(4, places // count)), rank))
        got = assert_exact(case, faults, stock)
    except IncompleteFile as cause:
        return f"not exact, and warned of {cause}"
    except AssertionError as error:
        raise AssertionError(f"{error}\ncase = {case}\nfaults = {faults}") from None
    return "exact" if len(got.entries("start")) > 1 else "exact, with no resume"


def configuration_trial(seed):
    """Every third seed has kills among its stops, and so resumes ordinary checkpoints and autosaves too."""
    return _trial(random.Random(seed), 1, STOPS if seed % 3 else (*STOPS, "kill", "kill"))


def crash_trial(seed):
    """Every fourth seed has two ranks."""
    return _trial(random.Random(f"crash {seed}"), 1 if seed % 4 else 2, (*CRASHES, "SIGTERM"))
