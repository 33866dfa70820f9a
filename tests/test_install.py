import hashlib
import shutil
from pathlib import Path

import pytest
import pytorch_lightning

from support.environments import FAULTS, assert_all_end_well, make_environment, run_faults, succeed
from support.jobs import ROOT
from support.marks import heavy


def digest_of_lightning():
    sources = sorted(Path(pytorch_lightning.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(bytes(path) + path.read_bytes() for path in sources)).hexdigest()


@pytest.mark.parametrize("source", ["wheel", *heavy("git URL")])
def test_install_is_the_only_step_and_uninstall_undoes_it(source):
    python, before = make_environment(), digest_of_lightning()
    pip, offline = (python, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        succeed(*pip, "wheel", *offline, "--wheel-dir=wheels", "./checkout")
        (target,) = Path("wheels").glob("*.whl")
    else:
        git = ("git", "-C", "checkout", "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            succeed(*git, *command)
        target = f"git+{Path('checkout').resolve().as_uri()}"
    succeed(*pip, "install", *offline, target)
    shutil.rmtree("checkout")
    assert_all_end_well(run_faults(python, "pytorch_lightning", *FAULTS))
    succeed(*pip, "uninstall", "--yes", "lightning-graceful")
    stock = run_faults(python, "pytorch_lightning", "broken-hook")
    assert "broken-hook: OSError('chained') + hook, on_train_end 0x" in stock and "ours is loaded: False" in stock
    assert digest_of_lightning() == before
