"""What an agent must provide, and the one loop that trains any of them."""
