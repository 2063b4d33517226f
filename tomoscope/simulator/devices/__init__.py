"""Simulated devices, which implement the real protocols."""
