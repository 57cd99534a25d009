"""One diffusion transformer that acts, predicts, and learns from video without actions."""
