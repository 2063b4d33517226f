"""The description of an instrument: profile, devices, geometry, calibration and simulation."""
