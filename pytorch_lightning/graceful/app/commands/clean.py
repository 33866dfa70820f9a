"""Removes what runs have left of this package's: stop checkpoints, autosaves, requeue files and their folders."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fsspec.core import url_to_fs
from tqdm import tqdm

from ...base.settings import SettingError
from ...storage import finished
from ...storage.files import remove_checkpoint
from ...storage.header import header_in, is_ordinary
from ...storage.locations import canonical, exists, is_own_file
from ...storage.peek import Damaged, peek
from ...storage.records import RunRecord, StateDirectory
from .text import complain, print_table, short_path


@dataclass(frozen=True)
class _Leftovers:
    run: RunRecord
    files: list[str]
    has_needless_folder: bool


def clean(state: StateDirectory, prefixes: list[str]) -> int:
    records = state.records(on_damage=complain)
    chosen = [_named(records, prefix) for prefix in prefixes] or [run for run in records if run.state == "finished"]
    found = [_leftovers(run, records) for run in {run.id: run for run in chosen}.values() if _is_over(state, run)]
    paths = [(each.run, path) for each in found for path in _paths(state, each)]
    if not paths:
        print("Nothing to remove.")
        return 0
    sizes = [_size(path) for _, path in paths]
    print_table([(run.id, _readable(size), short_path(path)) for (run, path), size in zip(paths, sizes, strict=True)])
    if not _is_confirmed(f"Remove these, {_readable(sum(sizes))} in all? [y/N] "):
        print("Nothing was removed.")
        return 1
    for each in found:
        if _is_unchanged(state, each.run):
            for path in each.files:
                remove_checkpoint(path)
            if each.has_needless_folder:
                state.folder(each.run.id).remove()
    return 0


def _named(records: list[RunRecord], prefix: str) -> RunRecord:
    start = prefix.strip().lower()
    runs = [run for run in records if start and run.id.startswith(start)]
    if len(runs) != 1:
        raise SettingError(f"{'Several runs have' if runs else 'No run has'} an id that starts with {prefix!r}.")
    return runs[0]


def _is_over(state: StateDirectory, run: RunRecord) -> bool:
    if is_alive := state.folder(run.id).is_alive(run, may_wait=True):
        complain(f"The run {run.id} is alive, and is left alone.")
    return not is_alive


def _is_unchanged(state: StateDirectory, run: RunRecord) -> bool:
    """It may have been continued while the question stood."""
    if not (is_same := state.folder(run.id).read_record().updated_at == run.updated_at):
        complain(f"The run {run.id} has gone on meanwhile, and is left alone.")
    return is_same


def _leftovers(run: RunRecord, records: list[RunRecord]) -> _Leftovers:
    named = {path for record in records for path in record.named_files}
    files = [path for path in run.own_files if canonical(path) not in named and _is_ours(path, run)]
    kept = replace(run, own_files=[path for path in run.own_files if path not in files])
    claiming = [run, *(record for record in records if record is not run)]
    return _Leftovers(run, files, has_needless_folder=run.state != "finished" or not finished.must_stay(kept, claiming))


def _is_ours(path: str, run: RunRecord) -> bool:
    """The file itself has to say so: the user may have saved something else under its name."""
    try:
        header = header_in(peek(path)) if is_own_file(path) and exists(path) else None
    except Damaged:
        return False
    return header is not None and header["run"] == run.id and not is_ordinary(header)


def _paths(state: StateDirectory, leftovers: _Leftovers) -> Iterator[str]:
    yield from leftovers.files
    if leftovers.has_needless_folder:
        yield str(state.folder(leftovers.run.id).path)


def _size(location: str) -> int:
    fs, path = url_to_fs(location)
    return int(fs.du(path))


def _readable(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))


def _is_confirmed(question: str) -> bool:
    try:
        return input(question).strip().lower() in ("y", "yes")
    except (EOFError, KeyboardInterrupt):
        print()
        return False
