"""The functions of Lightning that are patched for time limits and for saves at an error."""

from ...base.seam import Seam

CHECK_TIME = Seam(".callbacks:Timer._check_time_remaining", "self trainer .should_stop")
