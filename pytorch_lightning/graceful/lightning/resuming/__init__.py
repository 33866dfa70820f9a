"""Plans a resume, and carries it out."""
