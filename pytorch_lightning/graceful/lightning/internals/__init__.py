"""Lightning's private names, and how its loops count. ``seams`` lists what is patched."""
