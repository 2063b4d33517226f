"""Quantitative imaging: the outline of a body, the fluence inside it, and the absorption spectra."""
