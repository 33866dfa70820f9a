"""All that knows the private names of torch, and of the ``multiprocessing`` beneath it."""
