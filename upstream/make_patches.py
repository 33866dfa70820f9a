"""Writes the series for Lightning as OUT/upstream/000N-*.patch, for `git am`, and whole as OUT/upstream.patch."""

import argparse
import difflib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

from edits import EditError, parse

SERIES = Path(__file__).parent / "series"
AUTHOR = "lightning-graceful <lightning-graceful@example.invalid>"
Files = dict[str, str]


class Lightning:
    """Lightning's repository as the patches so far have left it. The installed package stands for its `src/`."""

    def __init__(self, checkout: Path | None) -> None:
        self._checkout = checkout
        self.changed: Files = {}

    def original(self, path: str) -> str:
        if self._checkout:
            file = self._checkout / path
        elif path.startswith("src/"):
            file = Path(importlib.metadata.distribution("lightning").locate_file(path.removeprefix("src/")))
        else:
            return ""
        return file.read_text(encoding="utf-8") if file.exists() else ""

    def apply(self, patch: Path) -> None:
        for file in sorted(patch.glob("*/**/*.py")):
            self.changed[file.relative_to(patch).as_posix()] = file.read_text(encoding="utf-8")
        for edit in parse((patch / "edits.txt").read_text(encoding="utf-8")):
            self.changed[edit.path] = edit.apply(self.changed.get(edit.path) or self.original(edit.path))

    def diff(self, since: Files) -> Iterator[str]:
        for path, after in sorted(self.changed.items()):
            before = since.get(path) or self.original(path)
            if before == after:
                continue
            yield f"diff --git a/{path} b/{path}\n" + ("" if before else "new file mode 100644\n")
            # The changelog's unreleased entries differ from one commit of Lightning to the next.
            context = 1 if path.endswith("CHANGELOG.md") else 3
            old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
            yield from difflib.unified_diff(old, new, f"a/{path}" if before else "/dev/null", f"b/{path}", n=context)


def write_series(out: Path, checkout: Path | None = None) -> list[Path]:
    lightning, patches, mails = Lightning(checkout), sorted(SERIES.glob("[0-9]-*")), {}
    for number, patch in enumerate(patches, 1):
        before = dict(lightning.changed)
        lightning.apply(patch)
        subject, _, description = (patch / "message.md").read_text(encoding="utf-8").partition("\n")
        header = f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: {AUTHOR}\nSubject: [PATCH {number}/{len(patches)}]"
        mails[out / f"upstream/000{patch.name}.patch"] = (
            f"{header} {subject}\n{description}---\n{''.join(lightning.diff(before))}"
        )
    (out / "upstream").mkdir(parents=True, exist_ok=True)
    for stale in out.glob("upstream/000*.patch"):
        stale.unlink()
    for path, text in {**mails, out / "upstream.patch": "".join(lightning.diff({}))}.items():
        path.write_text(text, encoding="utf-8")
    return list(mails)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("checkout", type=Path, nargs="?", help="a clone of Lightning (default: the installed package)")
    options = parser.parse_args()
    if options.checkout and not (options.checkout / "src/lightning/pytorch").is_dir():
        parser.error(f"{options.checkout} is no clone of Lightning: it has no src/lightning/pytorch")
    try:
        print(*write_series(options.out, options.checkout), options.out / "upstream.patch", sep="\n")
    except EditError as error:
        sys.exit(f"The series does not fit this Lightning. {error}")


if __name__ == "__main__":
    main()
