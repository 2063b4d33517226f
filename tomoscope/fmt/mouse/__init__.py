"""Synthetic injected mice, for the simulator and for training."""
