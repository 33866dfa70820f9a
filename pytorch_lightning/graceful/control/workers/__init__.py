"""Protects, waits for and ends DataLoader workers."""
