"""Where batches come from: data sets and replay."""
