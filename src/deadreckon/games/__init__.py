"""Turn-based games."""
