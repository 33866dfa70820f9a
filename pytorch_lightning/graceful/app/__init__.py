"""Activation, the layers of patches, the building of a run, and the commands."""
