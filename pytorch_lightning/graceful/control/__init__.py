"""The request to stop, the signals that make it, its deadlines, and the guarded shutdown."""
