"""What the agents that learn from demonstrations share."""
