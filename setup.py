"""Installs ``pytorch_lightning/graceful`` under the import name ``lightning_graceful``."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
SOURCE = "pytorch_lightning/graceful"
FACTORIES = "lightning_graceful.app.activation"

setup(
    name="lightning-graceful",
    version="0.3.0",
    license="Apache-2.0",
    description="A PyTorch Lightning run that is stopped or fails ends well, and resumes exactly.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    install_requires=(ROOT / "requirements/base.txt").read_text(encoding="utf-8").splitlines(),
    package_dir={"lightning_graceful": SOURCE},
    packages=["lightning_graceful", *(f"lightning_graceful.{name}" for name in find_packages(str(ROOT / SOURCE)))],
    package_data={"lightning_graceful": ["py.typed"]},
    entry_points={
        "pytorch_lightning.callbacks_factory": [f"lightning_graceful = {FACTORIES}:for_pytorch_lightning"],
        "lightning.pytorch.callbacks_factory": [f"lightning_graceful = {FACTORIES}:for_lightning"],
    },
)
