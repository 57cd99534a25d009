"""Changing weights: optimizers, update steps, schedules and averages."""
