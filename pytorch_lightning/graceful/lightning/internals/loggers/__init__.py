"""Where each of Lightning's loggers keeps its version and its rows, so that a resumed run can go on there."""
