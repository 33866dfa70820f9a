"""What a run is at one place, and how that is stored."""
