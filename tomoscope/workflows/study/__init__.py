"""A directory of scans as a study: the same ROIs on every scan, and group means over repeats of one condition."""
