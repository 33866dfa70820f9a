"""Writes the patches for Lightning, for `git am`.

OUT/upstream/alone/N-*.patch is one pull request, with only the patches that it needs. OUT/upstream/000N-*.patch is the
series, each patch on top of all before it, and OUT/upstream.patch is all of them as one diff.
"""

import argparse
import difflib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

from edits import Edit, EditError, parse

SERIES = Path(__file__).parent / "series"
AUTHOR = "lightning-graceful <lightning-graceful@example.invalid>"
# Several patches add a section to this page. The first of them to be applied brings the page itself.
DOCS_PAGE = "docs/source-pytorch/common/interruption.rst"
# The installed package has no docs. These entries give the diff its context, and git finds them at any offset.
STAND_INS = {"docs/source-pytorch/common/index.rst": "\n\n   ../advanced/model_init\n   ../common/tbptt\n"}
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
            return STAND_INS.get(path, "")
        return file.read_text(encoding="utf-8") if file.exists() else ""

    def apply(self, patch: Path) -> None:
        for file in sorted(patch.glob("*/**/*.py")):
            self.changed[file.relative_to(patch).as_posix()] = file.read_text(encoding="utf-8")
        edits = _edits_of(patch)
        has_page = DOCS_PAGE in self.changed or self.original(DOCS_PAGE)
        if not has_page and any(edit.path == DOCS_PAGE for edit in edits):
            edits = [*_edits_of(SERIES / "docs-page"), *edits]
        for edit in edits:
            self.changed[edit.path] = edit.apply(self.changed.get(edit.path) or self.original(edit.path))

    def diff(self, since: Files) -> Iterator[str]:
        for path, after in sorted(self.changed.items()):
            before = since.get(path) or self.original(path)
            if before == after:
                continue
            yield f"diff --git a/{path} b/{path}\n" + ("" if before else "new file mode 100644\n")
            # The changelog's unreleased entries differ from one commit of Lightning to the next.
            context = 1 if path.endswith("CHANGELOG.md") or path in STAND_INS else 3
            old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
            yield from difflib.unified_diff(old, new, f"a/{path}" if before else "/dev/null", f"b/{path}", n=context)


def _edits_of(patch: Path) -> list[Edit]:
    return list(parse((patch / "edits.txt").read_text(encoding="utf-8")))


def _needed_by(patch: Path) -> list[Path]:
    needs = patch / "needs.txt"
    names = needs.read_text(encoding="utf-8").split() if needs.exists() else []
    return [SERIES / name for name in names]


def _mails(lightning: Lightning, patches: list[Path]) -> Iterator[str]:
    for number, patch in enumerate(patches, 1):
        before = dict(lightning.changed)
        lightning.apply(patch)
        subject, _, description = (patch / "message.md").read_text(encoding="utf-8").partition("\n")
        header = f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nFrom: {AUTHOR}\nSubject: [PATCH {number}/{len(patches)}]"
        yield f"{header} {subject}\n{description}---\n{''.join(lightning.diff(before))}"


def write_series(out: Path, checkout: Path | None = None) -> list[Path]:
    whole, patches = Lightning(checkout), sorted(SERIES.glob("[0-9]-*"))
    names = [out / f"upstream/000{patch.name}.patch" for patch in patches]
    files = dict(zip(names, _mails(whole, patches), strict=True))
    files[out / "upstream.patch"] = "".join(whole.diff({}))
    for patch in patches:
        mails = _mails(Lightning(checkout), [*_needed_by(patch), patch])
        files[out / f"upstream/alone/{patch.name}.patch"] = "".join(mails)

    (out / "upstream/alone").mkdir(parents=True, exist_ok=True)
    for stale in [*out.glob("upstream/000*.patch"), *out.glob("upstream/alone/[0-9]-*.patch")]:
        stale.unlink()
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("checkout", type=Path, nargs="?", help="a clone of Lightning (default: the installed package)")
    options = parser.parse_args()
    if options.checkout and not (options.checkout / "src/lightning/pytorch").is_dir():
        parser.error(f"{options.checkout} is no clone of Lightning: it has no src/lightning/pytorch")
    try:
        print(*write_series(options.out, options.checkout), sep="\n")
    except EditError as error:
        sys.exit(f"The series does not fit this Lightning. {error}")


if __name__ == "__main__":
    main()
