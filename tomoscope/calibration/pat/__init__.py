"""Calibration fits of a PAT array, from recordings of a point source."""
