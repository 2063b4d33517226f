"""Operates a rig's devices, and detects from its frames the faults that read-back values do not reveal."""
