"""``python -m lightning_graceful check``: tries stops and resumes on a user's own script."""
