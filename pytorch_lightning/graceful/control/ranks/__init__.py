"""Makes all ranks stop together, and keeps one rank's failure from hanging the others."""
