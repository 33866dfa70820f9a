"""Whole files, the catalog that chooses among them, and when a run saves one."""
