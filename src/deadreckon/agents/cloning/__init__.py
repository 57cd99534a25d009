"""Behaviour cloning, Diffusion Policy and ACT: one agent, with a choice of heads."""
