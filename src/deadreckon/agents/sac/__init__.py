"""Soft actor-critic and XQC, for continuous actions."""
