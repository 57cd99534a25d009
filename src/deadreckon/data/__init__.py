"""Data sets: reading them, splitting them, and drawing batches."""
