"""All that knows the private names of Lightning, and how its loops count. ``seams`` lists what is patched."""
