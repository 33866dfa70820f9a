"""Wires the package into Lightning and torch at run time."""
