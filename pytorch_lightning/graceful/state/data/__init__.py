"""The position of a loader and its workers."""
