"""Makes a PyTorch Lightning run that is stopped or fails end well. Installing the package is enough to turn it on."""

from .configuration import SettingError, configure
from .errors import RankFailedError, StalledError
from .stopping.chaining import TeardownError
from .stopping.report import Report, last_report

__all__ = ["RankFailedError", "Report", "SettingError", "StalledError", "TeardownError", "configure", "last_report"]
