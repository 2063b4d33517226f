"""Calibration fits of an FMT rig: the sensor, the geometry and the fluorescence scale."""
