"""Makes a PyTorch Lightning run that is stopped or fails end well. Installing the package is enough to turn it on."""

from .configuration import SettingError, configure
from .core.chaining import TeardownError
from .core.report import Report, last_report
from .ranks.errors import RankFailedError

__all__ = ["RankFailedError", "Report", "SettingError", "TeardownError", "configure", "last_report"]
