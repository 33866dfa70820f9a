"""All that knows the private names of torch."""
