"""Guarded teardown, signals and workers for one process. Nothing here imports from outside this folder."""
