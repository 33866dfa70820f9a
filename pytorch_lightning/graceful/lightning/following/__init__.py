"""Follows a ``fit`` through its loops, so that it can be saved at any place."""
