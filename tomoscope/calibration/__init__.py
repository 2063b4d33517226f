"""Calibration fits and quality control: arrays in, records out."""
