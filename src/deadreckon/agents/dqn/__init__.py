"""Deep Q-learning, for discrete actions."""
