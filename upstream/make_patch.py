"""Writes the upstream pull request as a patch against the installed ``lightning``. Usage: make_patch.py OUTPUT"""

import ast
import difflib
import re
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
CORE = HERE.parent / "pytorch_lightning/graceful/core"
SOURCE = "src/lightning/pytorch"
CHANGELOG = {
    "Changed": "In single-process runs, `on_train_end` now also runs after an exception or Ctrl+C, and Ctrl+C takes"
    " effect between optimizer steps",
    "Fixed": "Fixed errors in teardown hooks hiding the original exception, and Ctrl+C being lost or turned into a"
    " `RuntimeError` by DataLoader workers",
}


class File:
    """One of Lightning's modules, edited by function name so that no line of it has to be repeated here."""

    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.before = self.text = (root / name).read_text(encoding="utf-8")

    def insert(self, function: str, code: str, at: str = "start", after: bool = False) -> None:
        """``at`` is ``start``, ``end``, or how the statement that the code goes before (or after) begins."""
        node = next(n for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.FunctionDef) and n.name == function)
        body = node.body[bool(ast.get_docstring(node)) :]
        if at in ("start", "end"):
            anchor, after = (body[0], False) if at == "start" else (body[-1], True)
        else:
            statements = (n for n in ast.walk(node) if isinstance(n, ast.stmt))
            anchor = next(statement for statement in statements if ast.unparse(statement).startswith(at))
        lines = self.text.splitlines(keepends=True)
        line = anchor.end_lineno if after else anchor.lineno - 1
        while not after and lines[line - 1].lstrip().startswith("#"):  # a comment stays with its statement
            line -= 1
        lines.insert(line, textwrap.indent(code + "\n", " " * anchor.col_offset))
        self.text = "".join(lines)

    def import_graceful(self) -> None:
        self.text = re.sub(
            r"^(?=from lightning\.pytorch)", "from lightning.pytorch import graceful\n", self.text, count=1, flags=re.M
        )


def edit(root: Path) -> list[File]:
    files: dict[str, File] = {}

    def file(name: str) -> File:
        return files.setdefault(name, File(root, name))

    call = file("trainer/call.py")
    call.insert(
        "_call_and_handle_interrupt",
        "if graceful.handles(trainer):\n    return graceful.call(trainer, trainer_fn, *args, **kwargs)",
    )
    call.insert("_call_teardown_hook", "graceful.note_closed(logger)", at="logger.finalize")
    call.insert("_call_teardown_hook", "graceful.note_closed(trainer.profiler)", at="trainer.profiler.describe")
    trainer = file("trainer/trainer.py")
    trainer.insert("_run", "graceful.enter_loops()", at="self._signal_connector.register", after=True)
    trainer.insert("_teardown", "graceful.note_closed(self)", at="end")
    fit = file("loops/fit_loop.py")
    fit.insert("on_run_start", "if graceful.start_training():\n    return", at="call._call_callback_hooks")
    fit.insert("on_run_end", "if graceful.end_training():\n    return", at="call._call_callback_hooks")
    fit.insert("on_advance_start", "graceful.before_epoch()")
    file("loops/training_epoch_loop.py").insert("advance", "graceful.before_batch(self)")
    for name, step in (("evaluation", "_evaluation_step"), ("prediction", "_predict_step")):
        loop = file(f"loops/{name}_loop.py")
        loop.insert("run", "graceful.enter_evaluation(self)", at="self.reset()")
        loop.insert(step, "graceful.evaluated_batch(self)", at="end")
        loop.insert("on_run_end", "graceful.leave_evaluation()", at="return ")
    loaders = file("utilities/combined_loader.py")
    loaders.text = re.sub(r"\biter\((?=iterable\)|self\.iterables\[)", "graceful.iterate(", loaders.text)
    file("callbacks/weight_averaging.py").insert("_swap_models", "graceful.note_swap(self)", at="end")
    for edited in files.values():
        edited.import_graceful()
    for name in ("model_checkpoint", "stochastic_weight_avg", "weight_averaging", "pruning"):
        file(f"callbacks/{name}.py").insert("on_train_end", "if trainer.interrupted:\n    return")
    changelog = file("CHANGELOG.md")
    for heading, entry in CHANGELOG.items():
        changelog.text = re.sub(rf"(### {heading}\n\n)(-\n\n)?", rf"\1- {entry}\n\n", changelog.text, count=1)
    return list(files.values())


def diff(path: str, before: str | None, after: str) -> str:
    old = "/dev/null" if before is None else f"a/{path}"
    return "".join(difflib.unified_diff((before or "").splitlines(True), after.splitlines(True), old, f"b/{path}"))


def main(output: Path) -> None:
    spec = find_spec("lightning")
    root = spec and Path(spec.origin).parent / "pytorch"
    if root is None or not (root / "callbacks/weight_averaging.py").exists():
        sys.exit("The patch is made against the `lightning` package, version 2.6, and that is not installed.")
    new = {f"{SOURCE}/graceful/core/{path.name}": path for path in sorted(CORE.glob("*.py"))}
    new[f"{SOURCE}/graceful/__init__.py"] = HERE / "wiring.py"
    new["tests/tests_pytorch/graceful/test_shutdown.py"] = HERE / "test_shutdown.py"
    parts = [diff(f"{SOURCE}/{file.name}", file.before, file.text) for file in edit(root)]
    parts += [diff(name, None, path.read_text(encoding="utf-8")) for name, path in new.items()]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(parts), encoding="utf-8")
    print(f"Wrote {output}. Apply it in a Lightning checkout with `git apply`.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
