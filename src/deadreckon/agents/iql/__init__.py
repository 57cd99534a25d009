"""Implicit Q-learning, which is written against public names alone."""
