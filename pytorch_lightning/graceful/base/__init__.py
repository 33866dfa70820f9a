"""Settings, errors, the console and the process."""
