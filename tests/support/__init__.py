"""Processes and environments that several tests use."""
