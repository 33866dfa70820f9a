"""The patches of each layer."""
