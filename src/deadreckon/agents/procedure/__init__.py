"""Procedure planning: the steps between a start and a goal, by projected diffusion."""
