"""The generators and attributes of a run's objects: finding, comparing and restoring them."""
