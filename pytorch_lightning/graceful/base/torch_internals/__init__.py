"""The private names of torch, and of the ``multiprocessing`` beneath it."""
