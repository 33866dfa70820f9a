"""All that knows Lightning: its private names, and the patches that wire the package into it."""
