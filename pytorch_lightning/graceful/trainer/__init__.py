"""Wires the package into a Trainer call: the layers of patches, and the following and resuming of a ``fit``."""
