"""Notes what a step may change, cheaply enough for every step, and puts it back after an error."""
