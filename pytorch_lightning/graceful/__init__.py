"""Makes a PyTorch Lightning run that is stopped or fails end well. Installing the package is enough to turn it on."""

from .base.errors import RankFailedError, StalledError
from .base.report import Report, last_report
from .base.settings import SettingError, configure
from .control.chaining import TeardownError

__all__ = ["RankFailedError", "Report", "SettingError", "StalledError", "TeardownError", "configure", "last_report"]
