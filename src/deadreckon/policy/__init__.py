"""Trained policies: saving, loading, acting, exporting, and trusting those of others."""
