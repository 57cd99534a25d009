"""AlphaZero: self-play in a game for two, with a search that follows its true rules."""
