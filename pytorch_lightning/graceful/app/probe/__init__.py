"""Judges a Lightning that is newer than this release by what it does."""
