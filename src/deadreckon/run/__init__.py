"""A run: its folder, config, checkpoints, metrics, trackers and signals."""
