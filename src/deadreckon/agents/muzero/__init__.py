"""MuZero: planning with a learned model of rewards, values and policies."""
