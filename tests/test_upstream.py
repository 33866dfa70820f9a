import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.environments import FAULTS, assert_all_end_well, make_environment, run_faults, succeed
from support.jobs import ROOT, execute


@pytest.mark.skipif(not version("lightning").startswith("2.6."), reason="the patch is made against the newest")
def test_the_patch_mends_a_copy_of_lightning_without_our_package():
    succeed(sys.executable, ROOT / "upstream/make_patch.py", "upstream.patch")
    shutil.copytree(Path(find_spec("lightning").origin).parent, "src/lightning")
    succeed("git", "init")
    succeed("git", "apply", "upstream.patch")
    python = make_environment("lightning")
    next(Path("environment").glob("lib/*/site-packages")).joinpath("lightning").symlink_to(
        Path("src/lightning").resolve()
    )
    output = run_faults(python, "lightning.pytorch", *FAULTS)
    assert_all_end_well(output, interrupt="SystemExit(1)")
    assert "ours is loaded: False" in output
    tests = execute([python, "-m", "pytest", "-q", "tests/tests_pytorch"])
    assert tests.wait(100) == 0 and "7 passed" in tests.output, tests.output
    assert "`on_train_end` now also runs" in Path("src/lightning/pytorch/CHANGELOG.md").read_text()
