"""SAC and DQN: the model-free baselines, which learn action values from replay."""
