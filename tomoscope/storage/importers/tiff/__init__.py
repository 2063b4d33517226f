"""TIFF stacks of FMT projections."""
