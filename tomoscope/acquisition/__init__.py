"""Rigs, the scan runner, readiness checks and safety mechanisms."""
