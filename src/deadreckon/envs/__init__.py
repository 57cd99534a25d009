"""Gymnasium environments that can be saved in the middle of an episode."""
