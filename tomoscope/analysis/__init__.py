"""Metrics, target finding and regions of interest."""
