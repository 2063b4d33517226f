"""Pools the scans of a study into group means, and compares the groups."""
