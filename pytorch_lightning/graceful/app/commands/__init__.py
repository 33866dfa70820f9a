"""What ``python -m lightning_graceful`` does. ``check`` has a package of its own."""
