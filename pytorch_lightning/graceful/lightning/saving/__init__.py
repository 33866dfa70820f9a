"""When and how a ``fit`` is saved, and which of its files stay."""
