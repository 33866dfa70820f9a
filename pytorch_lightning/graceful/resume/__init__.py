"""Saves a stopped `fit` with what Lightning leaves out of a checkpoint, and resumes it exactly."""
