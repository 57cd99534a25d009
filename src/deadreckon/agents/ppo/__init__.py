"""Proximal policy optimisation, for discrete and continuous actions."""
