"""Whole files, the records of runs, and the choice of the file that continues one. Nothing here needs torch."""
