"""Stored experience: the replay buffer, its memory, and prioritised sampling."""
