"""Accuracy benchmarks on simulated data."""
